"""How we spell what PyTorch's `nn` and its Modules have under other names."""

IN_NN = {
    "Parameter": "bp.Value(array)",
    "ModuleList": "a plain list",
    "ModuleDict": "a plain dict",
    "Identity": "nn.Sequential()",
    "functional": "the function's own name: nn.cross_entropy, bp.softmax, bp.relu, np.tanh",
    "MSELoss": "the function nn.mse_loss",
    "L1Loss": "the function nn.mae_loss",
    "HuberLoss": "the function nn.huber_loss",
    "CrossEntropyLoss": "the function nn.cross_entropy",
    "BCEWithLogitsLoss": "the function nn.binary_cross_entropy_with_logits",
    "BCELoss": "nn.binary_cross_entropy_with_logits, and leave out the last sigmoid",
    "NLLLoss": "nn.cross_entropy, and leave out the log_softmax",
    "utils": "max_grad_norm= in the optimiser, to clip gradients",
}
IN_A_MODULE = {
    "register_buffer": "self.name = bp.Value(array, requires_grad=False)",
    "register_parameter": "self.name = bp.Value(array)",
    "modules": "model.named_modules()",
    "float": "model.astype(np.float32)",
    "double": "model.astype(np.float64)",
    "to": "model.astype(dtype); there is no device but the CPU",
    **dict.fromkeys(["cpu", "cuda"], "model alone: there is no device but the CPU"),
}
