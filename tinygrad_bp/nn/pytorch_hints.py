"""What to write in place of the PyTorch names and options that `nn` lacks. Errors quote it."""

NN_NAMES = {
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
    "LogSoftmax": "the function bp.log_softmax",
    "Softplus": "the function bp.softplus",
    "MaxPool1d": "nn.MaxPool2d((1, kernel_size)), which takes (batch, channels, length) as it is",
    "AvgPool1d": "nn.AvgPool2d((1, kernel_size)), which takes (batch, channels, length) as it is",
    "AdaptiveAvgPool2d": "x.mean((2, 3), keepdims=True) for an output size of 1, or else nn.AvgPool2d",
    **{f"{name}Cell": f"nn.{name}, and give it one step, x[None]" for name in ("RNN", "GRU", "LSTM")},
    "TransformerEncoderLayer": "a Module of nn.MultiheadAttention, nn.LayerNorm and nn.Linear",
    "ConvTranspose1d": "nn.ConvTranspose2d with a kernel_size of (1, k), and give it x[:, :, None]",
    "GroupNorm": "nn.LayerNorm on x.reshape(len(x), groups, -1), and reshape the result back",
    "Dropout2d": "x * dropout(np.ones((*x.shape[:2], 1, 1))), with dropout = nn.Dropout(p)",
    "utils": "max_grad_norm= in the optimiser, to clip gradients",
}
MODULE_METHODS = {
    "register_buffer": "self.name = bp.Value(array, requires_grad=False)",
    "register_parameter": "self.name = bp.Value(array)",
    "modules": "model.named_modules()",
    "apply": "a loop over model.named_modules()",
    "requires_grad_": "p.requires_grad = False for each p in model.parameters(), to freeze them",
    "float": "model.astype(np.float32)",
    "double": "model.astype(np.float64)",
    "to": "model.astype(dtype); there is no device but the CPU",
    **dict.fromkeys(["cpu", "cuda"], "model alone: there is no device but the CPU"),
}
OPTIONS = {
    "proj_size": "For a narrower output, put an nn.Linear after the layer.",
    "add_bias_kv": "Append a trained row to key and to value with np.concatenate.",
    "add_zero_attn": "Append a row of zeros to key and to value with np.concatenate.",
    "kdim": "Bring key to embed_dim columns with an nn.Linear first.",
    "vdim": "Bring value to embed_dim columns with an nn.Linear first.",
    "padding_mode": "Leave it out: the padding is cut off the output, so nothing is filled in.",
    "output_size": "Choose the size with output_padding when you build the layer.",
    "recompute_scale_factor": "Give the output's size as size=, which has the same effect.",
}


def refuse_options(layer: str, **is_used: bool) -> None:
    """For the options that a layer lists only to keep PyTorch's order of arguments, and to explain."""
    for name, used in is_used.items():
        if used:
            raise NotImplementedError(f"{layer} lacks PyTorch's option {name}. {OPTIONS[name]}")
