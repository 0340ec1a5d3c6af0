/* The three kernels as C functions, which `_core` hands to kernels/native.pyx in a capsule. That
 * way they are compiled once. kernels/native.pxd explains the arguments. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define SHARDWRIGHT_C_API "shardwright._core.C_API"
#define SHARDWRIGHT_ERROR_SIZE 512

typedef struct {
    int (*simulate)(size_t tasks, const double* duration, const int32_t* resource, size_t edges,
                    const int32_t* edge_src, const int32_t* edge_dst, double* start, double* finish,
                    double* makespan, char* error);
    int (*solve_chain)(size_t layers, size_t choices, const double* node_cost,
                       const double* edge_cost, int32_t* choice, double* cost, char* error);
    int (*schedule_branches)(size_t branches, const int32_t* layers, size_t choices,
                             const double* step_cost, const int32_t* width, const double* exit_cost,
                             int32_t gpus, int64_t work_cap, int32_t* choice, double* start,
                             double* makespan, int* optimal, char* error);
} ShardwrightKernels;
