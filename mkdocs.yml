site_name: jaxfilter
site_description: Differentiable filtering in JAX
theme: readthedocs
strict: true
validation:
  anchors: warn
markdown_extensions:
  - tables
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warnings: false }
            filters: ["!^_", "!^(all_marked|check_fit|prepare|guess|improve|troubles|spare_parameters)$"]
            show_root_heading: true
            show_source: false
            show_if_no_docstring: false
nav:
  - Start: index.md
  - Models and data: models.md
  - Filtering:
      - Linear models: filtering.md
      - Nonlinear models: nonlinear.md
      - Continuous time: continuous.md
      - The particle filter: particles.md
      - Consistency and faults: diagnostics.md
  - Learning:
      - Fits: learning.md
      - Training through a filter: training.md
      - Results and saving: results.md
  - Time series:
      - SARIMAX: sarimax.md
      - Structural models: structural.md
      - Correlations and spectra: processes.md
  - Static models:
      - PCA: pca.md
      - Mixtures: mixtures.md
      - Gaussians and estimators: estimators.md
  - Precision: precision.md
  - Speed and scale:
      - Scale: scale.md
      - Kernels: kernels.md
      - Measurements: speed.md
  - From other libraries: migrating.md
  - API reference: api.md
  - Architecture: architecture.md
