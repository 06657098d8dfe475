"""Selection of the adapter for a model's class."""

from interact.models.adapters.base import Adapter, Model
from interact.models.adapters.bridge import BridgeAdapter
from interact.models.adapters.hooked import HookedAdapter


def get_adapter(model: Model) -> Adapter:
    class_names = {cls.__name__ for cls in type(model).__mro__}
    if "HookedTransformer" in class_names:
        return HookedAdapter(model)
    if "TransformerBridge" in class_names:
        return BridgeAdapter(model)
    raise TypeError(
        f"Expected a HookedTransformer or a TransformerBridge, not a {type(model).__name__}. "
        "interact.load_model(name) returns one."
    )
