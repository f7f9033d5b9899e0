site_name: Isocline
site_dir: build/site
use_directory_urls: false  # so that the site opens from the disk
strict: true
hooks: [tools/mkdocs_hooks.py]

theme:
  name: material
  font: false  # they would be fetched from another host
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 2}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Examples: examples.md
  - Manual:
      - solving.md
      - choosing.md
      - gradients.md
      - sbml.md
      - bayesian.md
      - errors.md
      - events.md
      - stochastic.md
      - delays.md
      - boundary.md
      - compiled.md
      - large.md
      - ensembles.md
      - linalg.md
      - analysis.md
      - backends.md
      - compatibility.md
  - Migrating:
      - diffrax.md
      - scipy.md
  - Inside:
      - benchmarks.md
      - problems.md
      - mathematics.md
      - tableaux.md
      - architecture.md
      - contributing.md
  - API reference:
      - isocline: api/isocline.md
      - isocline.errors: api/isocline.errors.md
      - isocline.linalg: api/isocline.linalg.md
      - isocline.analysis: api/isocline.analysis.md
      - isocline.plot: api/isocline.plot.md
      - isocline.sbml: api/isocline.sbml.md
