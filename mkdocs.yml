site_name: bertlab
strict: true
theme:
  name: readthedocs
  highlightjs: false # It would be fetched from another host.
markdown_extensions:
  - toc:
      permalink: true
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Start: index.md
  - Tutorials:
      - tutorials/tickets.md
      - tutorials/entities.md
      - tutorials/reranker.md
      - tutorials/pretraining.md
  - Fine-tuning:
      - tasks.md
      - data.md
      - few-labels.md
      - classification.md
      - multilabel.md
      - tagging.md
      - models.md
      - migrating.md
  - Search:
      - search.md
      - distillation.md
      - ranking.md
      - embeddings.md
  - Using a model:
      - predict.md
      - serving.md
      - export.md
      - compress.md
  - Experiments:
      - sweeps.md
      - compare.md
      - guarantees.md
      - scaling.md
      - python.md
  - Other models:
      - pretraining.md
      - corpus.md
      - convert.md
      - speech.md
  - Reference:
      - config.md
      - reference.md
      - benchmarks.md
      - formats.md
      - architecture.md
