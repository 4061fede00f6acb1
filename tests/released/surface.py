"""Prints every public name with its parameters, as JSON. surface.json has the last release's."""

import importlib
import inspect
import json

import hybrid_ep

MODULES = (
    *("hybrid_ep", "hybrid_ep.compat", "megatron_integration"),
    *("deep_ep", "deep_ep.utils", "deep_ep.hybrid_ep_buffer", "hybrid_ep_cpp"),
)


def parameters(value):
    """Those before "*" may be given by position."""
    try:
        listed = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return []
    bare = [each.replace(annotation=each.empty) for each in listed]
    named = [each for each in bare if each.kind is each.KEYWORD_ONLY]
    return [*(str(each) for each in bare if each not in named), "*", *map(str, named)]


def describe():
    hybrid_ep.compat.install()
    surface, seen = {}, set()
    for module in map(importlib.import_module, MODULES):
        for name in getattr(module, "__all__", dir(module)):
            if name.startswith("_") or name == "HybridEPTokenDispatcher":  # it needs Megatron
                continue
            value = getattr(module, name)
            is_called = (
                id(value) not in seen and value is not hybrid_ep.Plan
            )  # a buffer makes those
            surface[f"{module.__name__}.{name}"] = parameters(value) if is_called else []
            if inspect.isclass(value) and id(value) not in seen:
                for member in sorted(set(dir(value)) - set(dir(RuntimeError))):
                    if not member.startswith("_"):
                        found = parameters(getattr(value, member))
                        surface[f"{module.__name__}.{name}.{member}"] = found
            seen.add(id(value))
    return surface


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(found)}" for name, found in describe().items())
    print("{\n" + ",\n".join(lines) + "\n}")
