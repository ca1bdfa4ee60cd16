"""The kernels' cases, for a compiler that has no device."""

import jax
import jax.extend

from spectre_jax.parallel.mesh import lowering_for, sharding

SMEM_BYTES = 1 << 20  # of a TPU from v4 on, in JAX's tpu_info.py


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
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), lowering_for(mesh):  # Tells Pallas what the device is.
        lowered = jax.jit(function).lower(*there)
    return lowered.compile(options).as_text()


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def scalar_bytes(call):
    """Of a kernel's operands and scratch in SMEM, where a vector is padded to 128 words."""
    refs = [var.aval for var in call.params["jaxpr"].invars if "smem" in str(var.aval.memory_space).lower()]
    return sum(4 * 128 * -(-ref.size // 128) for ref in refs)
