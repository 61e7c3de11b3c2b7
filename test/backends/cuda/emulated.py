"""Makes small PTX kernels, by hand or from LLVM IR, and runs them on NumPy arrays."""

import numpy as np
from llvmlite import binding

from minitensor.backends.cuda.emulator import Module
from test.backends.cuda import ptxas


def from_llvm(ir, gpu="sm_90"):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple("nvptx64-nvidia-cuda")
    machine = target.create_target_machine(cpu=gpu, features="+ptx80", opt=3)
    module = binding.parse_assembly(ir)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    return machine.emit_assembly(module)


def by_hand(body, directives=""):
    """A kernel `k` with the pointers %a, %b and %c, the thread's index %t, and shared memory %s.

    %at, %bt and %st point to the thread's own four bytes. ptxas must accept it.
    """
    text = f""".version 8.0
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 dynamic[];
.visible .entry k(.param .u64 pa, .param .u64 pb, .param .u64 pc) {directives} {{
.reg .b64 %a, %b, %c, %at, %bt, %rd<9>;
.reg .b32 %t, %s, %st, %r<40>;
.reg .b16 %h<9>;
.reg .pred %p<9>;
ld.param.u64 %a, [pa]; ld.param.u64 %b, [pb]; ld.param.u64 %c, [pc];
mov.u32 %t, %tid.x; mov.u32 %s, dynamic; mad.lo.u32 %st, %t, 4, %s;
mad.wide.u32 %at, %t, 4, %a; mad.wide.u32 %bt, %t, 4, %b;
{body}
ret;
}}
"""
    ptxas.report(text, "-arch=sm_90a", "-O0")
    return text


def run(ptx, *arrays, threads=32, blocks=1, shared=0):
    """Launches `k` with a pointer to each array, and null for any further parameter."""
    module = Module(ptx)
    memory = [(array.ctypes.data, array.nbytes) for array in arrays]
    arguments = [address for address, _ in memory]
    arguments += [0] * (len(module.parameters("k")) - len(arguments))
    module.launch("k", (blocks, 1, 1), (threads, 1, 1), shared, arguments, memory)


def aligned(values):
    """A copy that starts at a multiple of 64 bytes."""
    room = np.empty(values.nbytes + 64, np.uint8)
    start = -room.ctypes.data % 64
    copy = room[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy
