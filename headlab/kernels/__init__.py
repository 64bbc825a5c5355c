"""Compiled solvers on plain arrays. They read feature rows where they lie."""
