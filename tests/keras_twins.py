"""The models of weights/fixtures/make_keras.py, as a user would write them in Gluon."""

from mxnet import nd
from mxnet.gluon import nn, rnn

EPSILON = 1e-3  # Keras's default


def chain(*blocks):
    net = nn.HybridSequential()
    net.add(*blocks)
    return net


def dense(units=4, **options):
    return nn.Dense(units, activation="tanh", **options)


def conv(channels=4, size=3, **options):
    return nn.Conv2D(channels, size, padding=size // 2, **options)


def batch_norm(**options):
    return nn.BatchNorm(epsilon=EPSILON, **options)


class Wired(nn.HybridBlock):
    """The given children, called as `wiring(self, F, x)` says."""

    def __init__(self, wiring, **children):
        super().__init__()
        self.wiring = wiring
        for name, child in children.items():
            setattr(self, name, child)

    def hybrid_forward(self, F, x):
        return self.wiring(self, F, x)


def cnn():
    features = conv(), batch_norm(), nn.Activation("relu"), nn.MaxPool2D(), nn.Dropout(0.2)
    return chain(*features, nn.Flatten(), nn.Dropout(0.2), dense(), nn.Dense(2))


def norm_after_flatten():
    flat = nn.Flatten(), batch_norm(), nn.PReLU(in_channels=24)
    return chain(conv(2), nn.AvgPool2D(), *flat, dense())


def convolutions():
    return chain(
        nn.Conv2D(6, (3, 2), groups=3),
        chain(nn.Conv2D(12, 2, groups=6, use_bias=False), nn.Conv2D(4, 1)),
        nn.Conv2D(4, 1, groups=2),
        nn.Conv2DTranspose(4, (3, 2), strides=2),
        nn.Conv2D(4, (3, 2)),
        *(nn.PReLU(in_channels=4), nn.PReLU(), nn.GlobalAvgPool2D(), dense()),
    )


def norms():
    return chain(
        *(conv(use_bias=False), batch_norm(scale=False), conv(), batch_norm(center=False)),
        *(nn.InstanceNorm(epsilon=EPSILON, scale=True), conv(), nn.GroupNorm(2, EPSILON)),
        *(nn.GlobalMaxPool2D(), nn.Flatten(), nn.LayerNorm(epsilon=EPSILON, scale=False), dense()),
        nn.LayerNorm(epsilon=EPSILON),
    )


class GroupNormByChannel(nn.HybridBlock):
    def __init__(self, groups, channels):
        super().__init__()
        self.norm = nn.GroupNorm(groups, EPSILON, center=False, scale=False)
        self.gamma = self.params.get("gamma", shape=(channels,))
        self.beta = self.params.get("beta", shape=(channels,))

    def hybrid_forward(self, F, x, gamma, beta):
        scaled = F.broadcast_mul(self.norm(x), gamma.reshape((1, -1, 1, 1)))
        return F.broadcast_add(scaled, beta.reshape((1, -1, 1, 1)))


def group_norm():
    return chain(conv(), GroupNormByChannel(2, 4))


def deep():
    return chain(*(dense() for _ in range(12)))


def nested():
    backbone = chain(chain(conv(), batch_norm()), conv(), batch_norm())
    return chain(conv(), batch_norm(), backbone, conv(), nn.GlobalAvgPool2D(), dense())


def partly_frozen():
    return chain(chain(*(dense(5) for _ in range(4))), dense(2))


def residual():
    first = conv(use_bias=False), batch_norm(), nn.Activation("relu")
    return Wired(
        lambda net, F, x: net.head(net.body(x) + net.shortcut(x)),
        body=chain(*first, conv(use_bias=False), batch_norm()),
        shortcut=chain(conv(size=1, use_bias=False), batch_norm()),
        head=dense(),
    )


def towers():
    def wiring(net, F, x):
        return net.head(F.concat(net.right(x), net.left(x)))

    return Wired(wiring, left=dense(), right=dense(), head=dense(2))


def joined():
    def wiring(net, F, x):
        maps = F.concat(net.wide(x), net.narrow(x))
        return net.head(F.concat(net.summary(maps.mean(axis=(2, 3))), maps.flatten()))

    return Wired(wiring, wide=conv(2), narrow=conv(3, 1), summary=dense(3), head=dense(2))


def decoder():
    reshape = nn.HybridLambda(lambda F, x: x.reshape((-1, 4, 3, 2)))
    return chain(dense(24), batch_norm(), reshape, nn.Conv2DTranspose(2, 2, strides=2))


def subclassed():
    def unit():
        norm = nn.LayerNorm(epsilon=EPSILON)
        return Wired(lambda net, F, x: net.norm(net.project(x)), project=dense(), norm=norm)

    def wiring(net, F, x):
        return net.out(net.after(net.blocks(net.first(x))))

    return Wired(wiring, first=dense(), blocks=chain(unit(), unit()), after=dense(), out=dense(2))


def recurrent():
    return chain(
        rnn.RNN(3, activation="tanh", layout="NTC"),
        rnn.LSTM(3, num_layers=2, layout="NTC"),
        rnn.GRU(3, layout="NTC"),
        rnn.GRU(2, num_layers=2, bidirectional=True, layout="NTC"),
        rnn.LSTM(3, bidirectional=True, layout="NTC"),
        *(dense(2, flatten=False), dense()),
    )


def recurrent_cells():
    cells = rnn.HybridSequentialRNNCell()
    for cell in (rnn.RNNCell(3), rnn.LSTMCell(3), rnn.LSTMCell(3), rnn.GRUCell(3)):
        cells.add(cell)
    sizes = (rnn.GRUCell, 2), (rnn.GRUCell, 2), (rnn.LSTMCell, 3)
    both_ways = [rnn.BidirectionalCell(kind(size), kind(size)) for kind, size in sizes]
    unrolled = [
        Wired(lambda net, F, x: net.cell.unroll(5, x, merge_outputs=True)[0], cell=cell)
        for cell in (cells, *both_ways)
    ]
    return chain(*unrolled, dense(2, flatten=False), dense())


def text():
    swap = nn.HybridLambda(lambda F, x: x.swapaxes(1, 2))
    return chain(nn.Embedding(7, 4), swap, nn.Conv1D(3, 2), nn.MaxPool1D(), dense())


class ImperativeCnn(nn.Block):
    """The twin of `cnn`, with its layers declared in another order than it calls them."""

    def __init__(self):
        super().__init__()
        self.output, self.hidden, self.norm, self.conv = nn.Dense(2), dense(), batch_norm(), conv()

    def forward(self, x):
        x = nd.Pooling(nd.relu(self.norm(self.conv(x))), kernel=(2, 2), stride=(2, 2))
        return self.output(self.hidden(self.flat(x)))

    def flat(self, x):
        return x.reshape((0, -1))
