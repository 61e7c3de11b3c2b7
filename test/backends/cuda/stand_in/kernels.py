"""The stand-in's compiler and processor, which are the emulator. Its `cuInit` runs this file."""

import ctypes
import itertools
import sys
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_longlong, c_size_t, c_uint, c_void_p

from minitensor.backends.cuda.emulator import Fault, Module
from minitensor.errors import CompileError

numbers, modules, counter = {}, {}, itertools.count()


@CFUNCTYPE(c_int, c_char_p, c_void_p, c_size_t)
def load(ptx, log, log_size):
    if ptx not in numbers:
        try:
            modules[number := next(counter)] = Module(ptx.decode())
        except CompileError as error:
            if log:
                words = str(error).encode()[: log_size - 1] + b"\0"
                ctypes.memmove(log, words, len(words))
            return -1
        numbers[ptx] = number
    return numbers[ptx]


@CFUNCTYPE(c_int, c_int, c_char_p)
def count_arguments(number, symbol):
    try:
        sizes = modules[number].parameters(symbol.decode())
    except KeyError:
        return -1
    return len(sizes) if set(sizes) <= {8} else -1


@CFUNCTYPE(c_int, c_int, c_char_p, POINTER(c_uint), POINTER(c_longlong), POINTER(c_size_t))
def run(number, symbol, sizes, arguments, regions):
    module, symbol = modules[number], symbol.decode()
    count = len(module.parameters(symbol))
    memory = {tuple(regions[2 * at : 2 * at + 2]) for at in range(count)} - {(0, 0)}
    try:
        module.launch(symbol, sizes[:3], sizes[3:6], sizes[6], arguments[:count], sorted(memory))
    except Fault as fault:
        print(f"stand-in: {fault}", file=sys.stderr)
        return 0
    return 1


for callback in (load, count_arguments, run):
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))  # C keeps them to the end
ctypes.CDLL("libcuda.so.1").stand_in_connect(load, count_arguments, run)
