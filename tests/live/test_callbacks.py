"""Runs the Arm code that CUPTI calls under an emulator. The other tests run the code for this processor."""

import shutil
import struct
import subprocess

from kernelmark.record.buffers import MACHINE_CODE
from tests.support.environment import missing

# Borrows a buffer whose address comes from stdin, and hands it back to stdout with half of it filled.
PROGRAM = """
.globl _start
_start: sub sp, sp, 32
        mov x0, sp
        add x1, sp, 8
        add x2, sp, 16
        bl lend
        ldp x2, x3, [sp]
        lsr x4, x3, 1
        bl take
        ldr x0, [sp, 16]
        mov x8, 93
        svc 0
.balign 8
lend:   .byte {lend}
        .quad 0, 4096
take:   .byte {take}
        .quad 1
"""


def test_the_arm_callbacks_pass_a_buffer_through_the_pipes(tmp_path):
    tools = ["aarch64-linux-gnu-as", "aarch64-linux-gnu-ld", "qemu-aarch64"]
    if not all(map(shutil.which, tools)):
        missing("qemu-user or binutils-aarch64-linux-gnu is not installed")
    lend, take = (", ".join(map(str, bytes.fromhex(code))) for code in MACHINE_CODE["aarch64"])
    (tmp_path / "a.s").write_text(PROGRAM.format(lend=lend, take=take))
    subprocess.run([tools[0], "a.s", "-o", "a.o"], cwd=tmp_path, check=True)
    subprocess.run([tools[1], "a.o"], cwd=tmp_path, check=True)
    address = 0x7F12_3456_7000
    for offered, lent in (struct.pack("<Q", address), address), (b"", 0):
        assert subprocess.check_output([tools[2], "a.out"], cwd=tmp_path, input=offered) == struct.pack(
            "<QQ", lent, 2048
        )
