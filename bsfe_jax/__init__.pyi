from . import (
    autoencoder as autoencoder,
    background_search as background_search,
    config as config,
    foreground_estimation as foreground_estimation,
    hierarchy as hierarchy,
    model as model,
    ncut as ncut,
    regions as regions,
    training as training,
)
from .autoencoder import (
    corrupt as corrupt,
    decode as decode,
    encode as encode,
    fine_tune as fine_tune,
    init as init,
    layer_loss as layer_loss,
    pretrain as pretrain,
    reconstruction_loss as reconstruction_loss,
)
from .background_search import (
    background_mask as background_mask,
    init_background_search as init_background_search,
    input_vectors as input_vectors,
    patch_logits as patch_logits,
    predict as predict,
)
from .config import (
    PRESETS as PRESETS,
    BsfeConfig as BsfeConfig,
    ForegroundConfig as ForegroundConfig,
    SearchConfig as SearchConfig,
)
from .foreground_estimation import (
    reconstruction_residual as reconstruction_residual,
    residual_saliency as residual_saliency,
    train_fe_sae as train_fe_sae,
)
from .hierarchy import (
    border_mask as border_mask,
    levels as levels,
    region_tree as region_tree,
    segment as segment,
    superpixel_mask as superpixel_mask,
)
from .ncut import affinities as affinities, normalized_cut as normalized_cut
from .regions import estimate_foreground as estimate_foreground
