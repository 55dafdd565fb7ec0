site_name: saljax API reference
docs_dir: docs/api

nav:
  - Overview: index.md
  - saljax: saljax.md
  - deepshallow_jax: deepshallow_jax.md
  - bsfe_jax: bsfe_jax.md

theme:
  name: readthedocs
  highlightjs: false

markdown_extensions:
  - pymdownx.superfences

hooks:
  - docs/export_names.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., common]
          options:
            docstring_style: google
            extensions: [docs/fence_doctests.py]
            preload_modules: [saljax_common]
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            inherited_members: true
            filters: ["!^_"]
            separate_signature: true
            show_signature_annotations: true
