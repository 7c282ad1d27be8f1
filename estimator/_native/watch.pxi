# Notices a change to the objects that a plan was made from, in a microsecond or so.

from cpython.dict cimport PyDict_Next
from cpython.object cimport PyObject, PyTypeObject
from cpython.list cimport PyList_GET_ITEM
from cpython.tuple cimport PyTuple_GET_ITEM


cdef bint dict_holds(container, tuple before) noexcept:
    cdef Py_ssize_t position = 0, i = 0, size = len(before)
    cdef PyObject* key
    cdef PyObject* value
    while PyDict_Next(container, &position, &key, &value):
        if i == size or key != PyTuple_GET_ITEM(before, i):
            return False
        if value != PyTuple_GET_ITEM(before, i + 1):
            return False
        i += 2
    return i == size


cdef bint list_holds(list container, tuple before) noexcept:
    if len(container) != len(before):
        return False
    for i in range(len(before)):
        if PyList_GET_ITEM(container, i) != PyTuple_GET_ITEM(before, i):
            return False
    return True


@cython.final
cdef class Watch:
    """Compares by identity, and keeps what it has seen, so that no address is used again."""

    cdef list objects  # each with its type and its dict of attributes
    cdef list attributes  # each with its object's dict and its name
    cdef dict containers  # by id, each with what it held

    def __cinit__(self):
        self.objects, self.attributes, self.containers = [], [], {}

    def add(self, subject, *names):
        """Its attributes, its classes', and what the lists and dicts of these names hold."""
        attributes = vars(subject)
        self.objects.append((subject, type(subject), attributes))
        self.add_container(attributes)
        for kind in type(subject).__mro__[:-1]:
            if (<PyTypeObject*>kind).tp_dict != NULL:
                self.add_container(<object>(<PyTypeObject*>kind).tp_dict)
        for name in names:
            self.add_container(attributes.get(name))

    def add_attributes(self, subject, *names):
        """Just these, and what they hold."""
        attributes = vars(subject)
        for name in names:
            self.attributes.append((attributes, name, attributes.get(name)))
            self.add_container(attributes.get(name))

    cdef add_container(self, container):
        if isinstance(container, dict):
            held = tuple([x for item in dict.items(container) for x in item])
        elif type(container) is list:
            held = tuple(container)
        else:
            return
        self.containers.setdefault(id(container), (container, held))

    def sees_no_change(self):
        cdef tuple entry
        for entry in self.objects:
            if type(entry[0]) is not entry[1] or entry[0].__dict__ is not entry[2]:
                return False
        for entry in self.attributes:
            if (<dict>entry[0]).get(entry[1]) is not entry[2]:
                return False
        for entry in self.containers.values():
            if type(entry[0]) is list:
                if not list_holds(entry[0], entry[1]):
                    return False
            elif not dict_holds(entry[0], entry[1]):
                return False
        return True
