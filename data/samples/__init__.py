"""The bundled samples. A wheel installs this folder as `bertlab.samples`."""
