"""The jobs that need both stages. Nothing else in `headlab` imports `backbone`."""
