"""JSON schemas that are deep through references."""


def chain(length, link=None, *, table="$defs", name="{}", ref="#/$defs/{}", label=None):
    """Definitions that each lead to the next, by default as arrays, and end in null. `label` names each one."""
    link = link or (lambda schema: {"type": "array", "items": schema})
    schemas = [*(link({"$ref": ref.format(index + 1)}) for index in range(length)), {"type": "null"}]
    if label:
        schemas = [{label[0]: label[1].format(index), **schema} for index, schema in enumerate(schemas)]
    return {table: {name.format(index): schema for index, schema in enumerate(schemas)}, "$ref": ref.format(0)}
