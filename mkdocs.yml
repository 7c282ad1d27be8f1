site_name: gluon-estimator
site_description: A faster, sturdier drop-in replacement for MXNet's gluon.contrib.estimator
site_dir: build/site
use_directory_urls: false # so that the site also opens from a folder

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.indexes, search.highlight]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

hooks: [mkdocs_hooks.py]
not_in_nav: examples/*

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # the compiled modules have nothing public
            docstring_style: google
            extensions: [mkdocs_hooks.py:ExamplesAsCode]
            docstring_section_style: list
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - Get started:
          - Migrate from MXNet's estimator: how-to/migrate.md
          - Come from Keras or Lightning: how-to/from-keras-or-lightning.md
          - Port a Module script: how-to/from-module.md
          - Come from GluonTS, Brainstorm or TensorLayerX: how-to/from-other-libraries.md
          - Try a run before you commit to it: how-to/quick-trial.md
          - Train in a notebook: how-to/notebooks.md
      - Feed it data:
          - Regression from a data frame: how-to/regression.md
          - Folders of images: how-to/image-folders.md
          - Dicts, several inputs and streams: how-to/other-batches.md
      - Steer training:
          - Fine-tune with frozen layers: how-to/fine-tune.md
          - Warm up and schedule the learning rate: how-to/schedules.md
          - Stop early: how-to/early-stopping.md
          - Clip and accumulate gradients: how-to/clip-and-accumulate.md
          - Use mixup, label smoothing and class weights: how-to/mixup-and-class-weights.md
          - Use several optimizers: how-to/several-trainers.md
          - Search for hyperparameters: how-to/search.md
      - Measure:
          - Evaluate and predict: how-to/evaluate-and-predict.md
          - Choose a metric: how-to/choose-a-metric.md
          - Plot and log a run: how-to/plot-and-log.md
      - Save and ship:
          - Resume after a crash or a kill: how-to/resume.md
          - Keep the best model: how-to/keep-the-best-model.md
          - Save and load weights: how-to/load-weights.md
          - Move weights to and from PyTorch: how-to/pytorch-weights.md
          - Export a model: how-to/export.md
          - Leave MXNet: how-to/leave-mxnet.md
          - Save a run's configuration: how-to/describe-a-run.md
      - Go faster:
          - Train on GPUs: how-to/gpus.md
          - Use mixed precision: how-to/mixed-precision.md
          - Train on several machines: how-to/several-machines.md
          - Speed up a slow script: how-to/slow-script.md
      - Extend it:
          - Write a handler: how-to/own-handler.md
          - Write a metric: how-to/own-metric.md
          - Write a loss: how-to/own-loss.md
          - Write a loop or a step: how-to/own-loop.md
          - Use GluonTS's callbacks: how-to/gluonts-callbacks.md
      - Whole models:
          - A sequence tagger: how-to/tagger.md
          - A multi-label classifier: how-to/multi-label.md
          - A detector from GluonCV: how-to/detection.md
          - A segmentation net from GluonCV: how-to/segmentation.md
          - A GAN: how-to/gan.md
          - A large embedding: how-to/sparse-weights.md
  - Reference:
      - Estimator: reference/estimator.md
      - Handlers: reference/handlers.md
      - Metrics: reference/metrics.md
      - Data: reference/data.md
      - History: reference/history.md
      - Checkpoints: reference/checkpoints.md
      - Weight files: reference/weights.md
      - ONNX: reference/onnx.md
      - Descriptions: reference/description.md
      - Constraints: reference/constraints.md
      - Adapters: reference/adapters.md
      - Command line: reference/command-line.md
      - Environment variables: reference/environment.md
      - Installation and versions: reference/versions.md
      - Differences from MXNet: reference/differences.md
  - Explanation:
      - The order of a run: explanation/run-order.md
      - The training step: explanation/step.md
      - Fast paths: explanation/fast-paths.md
      - Exact resume: explanation/exact-resume.md
      - How metrics work: explanation/metrics.md
      - GPUs: explanation/gpus.md
      - Benchmarks: explanation/benchmarks.md
      - Glossary: explanation/glossary.md
  - Contributing:
      - Architecture: architecture.md
      - Add a handler: contributing/add-a-handler.md
      - Add a metric: contributing/add-a-metric.md
      - Test on mock GPUs: contributing/mock-gpus.md
