"""The start-up check's trials, for a compiler that has no device."""

import jax

from spectre_jax.parallel.mesh import sharding


def abstract_trials(job):
    """Each trial with the shapes of its arguments. Making the arrays would take longer than compiling for them."""
    trials = []

    def arguments():
        trials.extend(job.sizes.cases(small=False))
        return [trial.args for trial in trials]

    shapes = jax.eval_shape(arguments)
    return list(zip(trials, shapes, strict=True))


def compiled_for(mesh, function, *args, **options):
    """The program's text. `options` are the compiler's."""
    there = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(mesh)), args)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # Tells Pallas what the device is.
        return jax.jit(function).lower(*there).compile(options).as_text()
