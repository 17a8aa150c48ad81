"""Runs mpi4py's test/main.py, which is the first argument, as on a library that has no sessions.

mpi4py expects sessions of every MPI 4 library. Several modules start one while they are imported, and all their other
tests would be lost. They skip only those of sessions if they get a NotImplementedError instead of Farside's error.
"""

import functools
import gc
import os
import runpy
import sys

from mpi4py import MPI

(methods,) = gc.get_referents(vars(MPI.Session))  # The class itself refuses changes.
init = methods["Init"].__func__


@functools.wraps(init)
def init_if_supported(*arguments, **keywords):
    try:
        return init(*arguments, **keywords)
    except MPI.Exception as error:
        if error.Get_error_class() == MPI.ERR_UNSUPPORTED_OPERATION:
            raise NotImplementedError from error
        raise


methods["Init"] = classmethod(init_if_supported)
del sys.argv[0]
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
