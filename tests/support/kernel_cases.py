"""The kernels' cases, for a compiler that has no device."""

import jax

from spectre_jax.parallel.mesh import sharding


def abstract_cases(job):
    """Returns each case with the shapes of its arguments. Making the arrays would take longer than compiling."""
    cases = []

    def arguments():
        cases.extend(job.sizes.cases(small=False))
        return [case.args for case in cases]

    shapes = jax.eval_shape(arguments)
    return list(zip(cases, shapes, strict=True))


def compiled_for(mesh, function, *args, **options):
    """Compiles a function for a mesh of absent devices, and returns its text. `options` are the compiler's."""
    there = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(mesh)), args)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # Tells Pallas what the device is.
        return jax.jit(function).lower(*there).compile(options).as_text()
