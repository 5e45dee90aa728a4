site_name: gradproof
site_description: Find silent numerical bugs in PyTorch code, and where they are.
strict: true
exclude_docs: |
  _site/*.py
  __pycache__/
extra_css: [_site/wide.css]
hooks: [docs/_site/hooks.py]
watch: [README.md, src]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # it would come from another host
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: blue grey
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue grey

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/_site/docstrings.py]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - glossary.md
      - switching.md
  - Recipes:
      - recipes/lora.md
      - recipes/lightning.md
      - recipes/resuming.md
      - recipes/accumulation.md
      - recipes/onnx.md
      - recipes/ci.md
  - Training goes badly:
      - watch.md
      - gradients.md
      - ties.md
  - A kernel is new:
      - kernels.md
      - embedding-bag.md
  - A port or export differs:
      - compare.md
      - shipping.md
  - The answer is odd:
      - invariants.md
      - explain.md
  - Two runs diverge:
      - traces.md
      - distributed.md
  - Reading a result:
      - findings.md
      - reports.md
      - limits.md
  - Reference:
      - command.md
      - api.md
      - pytest.md
      - large-models.md
      - releases.md
      - trace-format.md
  - Inside gradproof:
      - faults-found.md
      - method.md
      - benchmarks.md
      - development.md
