"""What a network holds in Python, and a recording would therefore freeze."""

import operator

import torch

_OF_EVERY_MODULE = vars(torch.nn.Module()).keys()


class Snapshot:
    """The objects behind a network's attributes, layers, parameters and buffers. Not the numbers in its tensors."""

    def __init__(self, network: torch.nn.Module) -> None:
        places = [
            (holder, name)
            for module in network.modules()
            for holder in (vars(module), module._modules, module._parameters, module._buffers)
            for name in holder.keys() - _OF_EVERY_MODULE
        ]
        self._holders, self._names = [holder for holder, _ in places], [name for _, name in places]
        self._objects = list(map(dict.get, self._holders, self._names))
        self._tensors = [*network.parameters(), *network.buffers()]
        self._data = [tensor.data for tensor in self._tensors]
        self._addresses = list(map(torch.Tensor.data_ptr, self._data))

    def holds(self) -> bool:
        is_in_place = self._addresses == list(map(torch.Tensor.data_ptr, self._tensors))
        return is_in_place and all(map(operator.is_, map(dict.get, self._holders, self._names), self._objects))

    def restore(self) -> None:
        for holder, name, value in zip(self._holders, self._names, self._objects, strict=True):
            holder[name] = value
        for tensor, data in zip(self._tensors, self._data, strict=True):
            tensor.data = data
