"""Runs the OpenCL tests once on each installed driver, and counts the results for each.

Arguments other than --env and --only go to pytest.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from test.common import ROOT, run_python

TESTS = [
    "test/backends/test_conformance.py",
    "test/backends/test_opencl.py",
    "test/codegen/test_gpu_families.py",
    "test/codegen/test_gpu_serial.py",
]
# A processor runs both sets of schedules. A GPU runs only its own: llvmpipe takes minutes to
# compile the vector code of one attention kernel.
ON_A_PROCESSOR = "test_opencl or (CL and not clang)"
ON_A_GPU = "test_opencl or CL-gpu or (CL and test_gpu_families)"


def drivers(environments):
    """Each driver's registration file, and the variables under which it alone is loaded."""
    for root in (Path("/"), *environments):
        for file in sorted(root.glob("etc/OpenCL/vendors/*.icd")):
            variables = {"OCL_ICD_VENDORS": str(file), "CL_DEVICE": "", "CL_SCHEDULES": ""}
            if "rusticl" in file.name:  # its device for processors is hidden; Mesa 22 reads LP_CL
                variables |= {"RUSTICL_ENABLE": os.environ.get("RUSTICL_ENABLE", "llvmpipe")}
                variables |= {"LP_CL": "1"}
            if root != Path("/") and (library := root / "lib/libstdc++.so.6").exists():
                variables["LD_PRELOAD"] = str(library)  # or NumPy loads the system's older one
            yield file, variables


def run_tests(variables, arguments):
    """Whether they passed, and their counts in words."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.xml"
        options = ["-q", "-m", "", f"--junitxml={report}", *arguments]
        command = [sys.executable, "-m", "pytest", *options, *TESTS]
        status = subprocess.run(command, env=os.environ | variables, cwd=ROOT).returncode
        if not report.exists():
            return False, f"pytest ended with status {status}"
        suite = ElementTree.parse(report).find("testsuite").attrib
    others = sum(int(suite[outcome]) for outcome in ("failures", "errors", "skipped"))
    return status == 0, f"{int(suite['tests']) - others} of {suite['tests']} passed"


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--env", type=Path, action="append", default=[], help="a conda environment")
    parser.add_argument("--only", default="", help="part of the name of a driver's .icd file")
    args, for_pytest = parser.parse_known_args()
    for folder in args.env:
        if not any(folder.glob("etc/OpenCL/vendors/*.icd")):
            parser.error(f"{folder} has no driver in etc/OpenCL/vendors")

    found = []
    for file, variables in drivers(folder.resolve() for folder in args.env):
        if args.only in file.name:
            listed = run_python("-m", "minitensor", "CL", **variables).stdout
            in_use = re.search(r"\(in use\): (.*)", listed)
            print(f"{file.name}: {in_use[1] if in_use else 'no device'}", flush=True)
            wanted = ON_A_GPU if "opencl-gpu" in listed else ON_A_PROCESSOR
            found += [(in_use[1], variables, wanted)] if in_use else []
    if not found:
        sys.exit("no OpenCL driver has a device")

    results = []
    for device, variables, wanted in found:
        print(f"\n{device}", flush=True)
        results.append((device, *run_tests(variables, ["-k", wanted, *for_pytest])))
    print("", *(f"{counts} on {device}" for device, _, counts in results), sep="\n")
    sys.exit(not all(passed for _, passed, _ in results))


if __name__ == "__main__":
    main()
