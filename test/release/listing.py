"""Lists the public interface of whichever minitensor is imported: names, arguments and defaults."""

import importlib
import inspect
import pkgutil
import re

# What is public in each module, besides its `__all__`.
MODULES = {
    "minitensor": "",
    "minitensor.amp": "",
    "minitensor.device": "Device",
    "minitensor.dtype": "dtypes DType AddrSpace",
    "minitensor.engine.jit": "TinyJit",
    "minitensor.errors": "MinitensorError ShapeError DTypeError IndexingError ShardingError "
    "DeviceError JitError CompileError CheckpointError",
    "minitensor.helpers": "getenv fetch colored trange tqdm prod partition dedup get_child Timing "
    "Profiling Context ContextVar GlobalCounters CI DEBUG BEAM JIT TRAINING",
    "minitensor.launch": "",
    "minitensor.nn": "",
    "minitensor.nn.datasets": "",
    "minitensor.nn.optim": "",
    "minitensor.nn.state": "",
    "minitensor.parallel": "",
    "minitensor.tensor": "Tensor",
    "minitensor.uop.ops": "UOp Ops UPat PatternMatcher graph_rewrite KernelInfo AxisType",
}
# Of these classes only the members given here are promised.
ONLY = {
    "UOp": "range placeholder variable bind val shape size numel dtype flatten reshape after store "
    "set eq cast where maximum exp2 log2 sqrt end group sink simplify multi src __getitem__",
    "AxisType": "LOOP REDUCE UPCAST GLOBAL",
    "AddrSpace": "REG LOCAL",
    "DType": "base",
    "Ops": "",
    "UPat": "",
    "PatternMatcher": "",
    "KernelInfo": "",
}
ALL_MEMBERS = {"Tensor", "dtypes", "Device", "GlobalCounters"}
# Of the other classes: operators, whatever has a docstring, and these.
UNDOCUMENTED = {"zero_grad", "step", "schedule_step", "lr", "device", "ranks", "reset"}
# How Python itself treats an object is no part of the interface.
_MACHINERY = {"__init__", "__new__", "__post_init__", "__reduce__", "__setattr__", "__delattr__"}


def parameters(function):
    """Each one as it is written, with a `*` before those that need their name."""
    found = []
    for x in inspect.signature(function).parameters.values():
        if x.kind is x.KEYWORD_ONLY and "*" not in found:
            found.append("*")
        if x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD):
            found.append("*" * (1 + (x.kind is x.VAR_KEYWORD)) + x.name)
            found += ["*"] * (x.kind is x.VAR_POSITIONAL)
        else:
            default = re.sub(r" at 0x\w+", "", repr(x.default))
            found.append(x.name if x.default is x.empty else f"{x.name}={default}")
    return found[:-1] if found[-1:] == ["*"] else found


def _is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("minitensor")


def _members(name, owner):
    if name in ONLY:
        return ONLY[name].split()
    if not _is_ours(owner) or not (inspect.isclass(owner) or name in ALL_MEMBERS):
        return []
    found = []
    for key in dir(owner):
        member = inspect.getattr_static(owner, key)
        member = getattr(member, "fget", getattr(member, "__func__", member))
        is_function = inspect.isfunction(member) and _is_ours(member)
        if key.startswith("_"):
            is_public = key.endswith("__") and is_function and key not in _MACHINERY
        else:
            is_documented = is_function and member.__doc__
            is_public = name in ALL_MEMBERS or is_documented or key in UNDOCUMENTED
        found += [key] * bool(is_public)
    return found


def public_paths():
    """Each as `module:name` or `module:name.member`. A class's members are listed once."""
    seen = set()
    for module_name, more in MODULES.items():
        module = importlib.import_module(module_name)
        yield module_name
        own = [] if module_name == "minitensor.tensor" else getattr(module, "__all__", [])
        for name in sorted({*more.split(), *own}):
            yield f"{module_name}:{name}"
            if id(value := getattr(module, name)) not in seen:
                seen.add(id(value))
                yield from (f"{module_name}:{name}.{key}" for key in _members(name, value))


def described(path):
    """The parameters of what can be called, an error's bases, and None for anything else."""
    value = pkgutil.resolve_name(path)
    if inspect.isclass(value) and issubclass(value, Exception):
        return {"bases": sorted(base.__name__ for base in value.__mro__[1:])}
    is_enum = hasattr(value, "__members__")
    if callable(value) and _is_ours(value) and not is_enum and not path.endswith(":UOp"):
        return parameters(value)
    return None


def settings():
    """Their values, which are the defaults in an empty environment."""
    from minitensor.helpers import ContextVar

    return {key: setting.value for key, setting in sorted(ContextVar._by_name.items())}


def incompatibility(old, new):
    """Why a call that suits the parameters `old` could fail, or mean something else, with `new`."""

    def split(written):
        names = [x for x in written if not x.startswith("**")]
        at = names.index("*") if "*" in names else len(names)
        return names[:at], names[at + 1 :], any(x.startswith("**") for x in written)

    (old_ordered, old_named, old_rest), (ordered, named, rest) = split(old), split(new)
    # A parameter may gain a default.
    now = {x: x if x in old else x.partition("=")[0] for x in (*ordered, *named)}
    if [now[x] for x in ordered[: len(old_ordered)]] != old_ordered:
        return "the order, a name or a default has changed"
    if lost := set(old_named) - set(now.values()):
        return f"{lost.pop()} is gone or has another default"
    if needed := [x for x in now if now[x] not in old and "=" not in x and x[0] != "*"]:
        return f"{needed[0]} is new and has no default"
    return "it takes no further keywords" if old_rest and not rest else None
