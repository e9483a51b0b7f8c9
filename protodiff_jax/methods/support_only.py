from protodiff_jax.methods.base import Method

METHODS: tuple[Method, ...] = ()
