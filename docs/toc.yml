root: README
subtrees:
  - caption: Getting started
    entries:
      - file: docs/tutorial
      - file: docs/recipes
  - caption: User guide
    entries:
      - file: docs/guide/data
      - file: docs/guide/search
      - file: docs/guide/ensembles
      - file: docs/guide/keys
      - file: docs/guide/losses
      - file: docs/guide/networks
      - file: docs/guide/continued-training
      - file: docs/guide/online
      - file: docs/guide/saving
      - file: docs/guide/export
      - file: docs/guide/sklearn
      - file: docs/guide/devices
      - file: docs/guide/gpu
      - file: docs/performance
  - caption: Notebooks
    entries:
      - glob: notebooks/*
  - caption: Reference
    entries:
      - file: docs/reference/api
      - file: docs/reference/input
      - file: docs/reference/training
      - file: docs/reference/results
      - file: docs/reference/custom-functions
      - file: docs/reference/engines
      - file: docs/reference/onnx
      - file: docs/reference/file-format
  - caption: Development
    entries:
      - file: CONTRIBUTING
      - file: docs/architecture
      - file: docs/extending
