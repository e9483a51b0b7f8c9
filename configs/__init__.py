"""The shipped experiments, importable as `protodiff_jax.configs`."""
