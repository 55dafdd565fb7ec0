from . import config as config, network as network, training as training
