"""What another project would write to call the kernels from Cython."""

import numpy as np

from libc.stdint cimport int32_t

from shardwright.kernels cimport native


def simulate(double[::1] duration, int32_t[::1] resource, int32_t[::1] src, int32_t[::1] dst):
    cdef double[::1] start = np.empty(len(duration)), finish = np.empty(len(duration))
    cdef double makespan
    cdef char error[native.ERROR_SIZE]
    with nogil:
        if native.simulate(
            duration.shape[0], &duration[0], &resource[0], src.shape[0], &src[0], &dst[0],
            &start[0], &finish[0], &makespan, error,
        ):
            raise ValueError(error.decode())
    return np.asarray(start), np.asarray(finish), makespan


def solve_chain(double[:, ::1] node, double[:, :, ::1] edge):
    cdef int32_t[::1] choice = np.empty(len(node), np.int32)
    cdef double cost
    with nogil:
        if native.solve_chain(
            node.shape[0], node.shape[1], &node[0, 0], &edge[0, 0, 0], &choice[0], &cost, NULL
        ):
            raise ValueError("no message was asked for")
    return cost, np.asarray(choice)


def schedule_branches(
    int32_t[::1] layers, double[:, :, ::1] cost, int32_t[:, ::1] width, int gpus,
    double[:, ::1] exits=None,
):
    cdef int32_t[::1] choice = np.empty(len(cost), np.int32)
    cdef double[::1] start = np.empty(len(cost))
    cdef double *exit_cost = NULL if exits is None else &exits[0, 0]
    cdef double makespan
    cdef int optimal
    cdef char error[native.ERROR_SIZE]
    with nogil:
        if native.schedule_branches(
            layers.shape[0], &layers[0], width.shape[1], &cost[0, 0, 0], &width[0, 0], exit_cost,
            gpus, native.DEFAULT_WORK_CAP, &choice[0], &start[0], &makespan, &optimal, error,
        ):
            raise ValueError(error.decode())
    return makespan, np.asarray(choice), np.asarray(start), bool(optimal)
