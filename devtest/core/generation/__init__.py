"""From templates to tests: marks, then variants, then the metaclass."""
