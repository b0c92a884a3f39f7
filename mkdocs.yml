# `make docs` builds the site. It first copies the pages, and the files that they link to, into docs_dir.
site_name: isotrain
docs_dir: target/manual/pages
site_dir: target/manual/site
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: data/README.md

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions: [pymdownx.superfences, {toc: {permalink: true}}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - README.md
  - docs/tutorial.md
  - docs/concepts.md
  - docs/troubleshooting.md
  - Guides:
      - Train a PyTorch model: docs/python.md
      - Keep your own loop: docs/from-ddp.md
      - Load data from Python: docs/loaders.md
      - Use collectives in a step: docs/replicas.md
      - Train an OpenMMLab config: docs/migrating-from-mmcv.md
      - Use OpenMMLab's parts: docs/openmmlab-parts.md
      - Prepare data for a recipe: docs/data.md
      - Fine-tune and export: docs/weights.md
      - Read text: docs/text-recognition.md
      - Detect objects: docs/detection.md
      - Generate images: docs/gan.md
      - Train from Rust: docs/library.md
      - Train faster, in less memory: docs/speed.md
      - Use GPUs: docs/devices.md
      - Use several hosts: docs/hosts.md
      - Stop and resume: docs/checkpoints.md
      - Survive lost processes: docs/elastic.md
      - Verify a run: docs/verifying.md
  - Reference:
      - docs/reference.md
      - docs/command.md
      - docs/recipes.md
      - docs/transforms.md
      - docs/cross-shard.md
      - docs/limits.md
      - docs/benchmarks.md
  - Working on isotrain:
      - CONTRIBUTING.md
      - docs/building.md
      - docs/architecture.md
      - docs/scaling.md
