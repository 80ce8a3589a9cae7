from importlib import import_module
from pkgutil import iter_modules


def find_build(name):
    """The function of this name in any module of this folder. It writes its build to a given folder."""
    modules = (import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__))
    return next(vars(module)[name] for module in modules if name in vars(module))
