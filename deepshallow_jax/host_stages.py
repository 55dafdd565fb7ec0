"""RBD and MSSF as pipeline stages, and the panels of the paper's figure 2."""

from deepshallow_jax.background_detection import rbd
from deepshallow_jax.superpixel_fusion import mssf, mssf_scales
from saljax_common.inference.model import (
    DecodedState,
    HostStage,
    Panel,
    PredictedState,
    Saliency,
    State,
)


class UnfusedState(DecodedState, PredictedState):
    """The state before MSSF: the image and its saliency map."""


class FusedState(PredictedState):
    """The state after MSSF.

    Attributes:
        unrefined: The map before MSSF: floats [h, w] in [0, 1], where 1 is salient.
    """

    unrefined: Saliency


def _run_rbd(state: DecodedState) -> PredictedState:
    return {"saliency": rbd(state["rgb"])}


def _run_mssf(state: UnfusedState) -> FusedState:
    return {"unrefined": state["saliency"], "saliency": mssf(state["rgb"], state["saliency"])}


RBD_STAGE, MSSF_STAGE = HostStage(_run_rbd), HostStage(_run_mssf)


def build_panels(state: State) -> list[list[Panel]]:
    """Builds the panels that `saljax explain` draws.

    Args:
        state: One image's state after all stages of a model.

    Returns:
        Rows of (title, array): the image, the deep map and the prior if the model has them, and
        the final map. With MSSF, the first row ends with the map before fusion, and a second row
        has each superpixel scale and the final map.
    """
    panels = [("image", state["rgb"])]
    if "deep" in state:
        panels.append(("deep", state["deep"]))
    if "prior" in state:
        panels.append(("prior (RBD)", state["prior"] / 255))
    final_panel = ("final", state["saliency"])
    if "unrefined" not in state:
        return [[*panels, final_panel]]
    scales = mssf_scales(state["rgb"], state["unrefined"])
    scale_panels = [(f"{100 * n} superpixels", scale) for n, scale in enumerate(scales, 1)]
    return [[*panels, ("fused", state["unrefined"])], [*scale_panels, final_panel]]
