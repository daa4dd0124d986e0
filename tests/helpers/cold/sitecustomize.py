"""Shortens the start of each new interpreter that a test launches, which is where the slow tests spend most time."""

import gc

import wrapt

gc.set_threshold(50_000)  # a fifth of the imports' time would go into looking for garbage


@wrapt.when_imported("torchmetrics.utilities.imports")
def without_optional_libraries(imports):
    """Lightning imports torchmetrics, which imports these wherever they are installed. No test uses them through it."""
    for name in vars(imports).copy():
        if name.startswith(("_SCIPY_", "_SCIPI_", "_TRANSFORMERS_", "_MATPLOTLIB_")):
            setattr(imports, name, False)


@wrapt.when_imported("lightning_utilities.core.imports")
def without_scipy(imports):
    is_available = imports.package_available
    imports.package_available = lambda name: name != "scipy" and is_available(name)
