"""Values for JSON Schemas."""


def instance(schema):
    """A value with every property of the schema."""
    if not isinstance(schema, dict):
        return "x"
    if choices := schema.get("enum") or schema.get("anyOf") or schema.get("oneOf"):
        return choices[0] if "enum" in schema else instance(choices[0])
    kind = schema.get("type", "object" if "properties" in schema else "string")
    match kind[0] if isinstance(kind, list) else kind:
        case "object":
            return {name: instance(part) for name, part in schema.get("properties", {}).items()}
        case "array":
            return [instance(schema.get("items", {}))] * max(schema.get("minItems", 1), 1)
        case "integer" | "number":
            return schema.get("minimum", 1)
        case "boolean":
            return True
    return "x" * max(schema.get("minLength", 1), 1)
