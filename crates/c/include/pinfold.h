/*
 * pinfold decides which CPUs, memory and devices each task of a job gets, and makes the kernel
 * keep to it. Link with `pkg-config --libs pinfold`. SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * Errors. A call that can fail returns a status, or a handle that is NULL on failure. If it fails
 * and `error` is not NULL, it stores a new error there, for pinfold_error_free. If it succeeds it
 * leaves `*error` alone. A NULL handle or string is an error, except where a function says otherwise.
 *
 * Handles. Each has its own _free function, which takes NULL too. No handle borrows from another or
 * from a string, so free them in any order.
 *
 * Buffers. `size` is the buffer's size in bytes. Unless `needed` is NULL, it gets the number of bytes
 * that the answer takes, with the final NUL of a text; after any other failure it gets 0. A NULL or
 * short buffer is PINFOLD_INVALID_INPUT, and nothing is written to it.
 *
 * Threads. Any thread may use any handle at any time, until one frees it. Calls that read the
 * environment say so, and like getenv they must not run beside setenv.
 *
 * Fork. A child may use the handles that no other thread was using at the fork. The functions
 * allocate, so they are not for a signal handler or the child of vfork.
 */

#ifndef PINFOLD_H
#define PINFOLD_H

/* Generated from crates/c/src by `cargo xtask c header`. */

#include <stdbool.h>
#include <stddef.h>

// Success, or the kind of an error. The numbers never change. A later release may add some: treat
// those as `PINFOLD_SYSTEM`.
typedef enum {
    // No error.
    PINFOLD_OK = 0,
    // An argument, or a file that it names, is invalid.
    PINFOLD_INVALID_INPUT = 1,
    // There are too few CPUs or devices, or too little memory.
    PINFOLD_DOES_NOT_FIT = 2,
    // A job, process or file is not there.
    PINFOLD_NOT_FOUND = 3,
    // The name is taken.
    PINFOLD_ALREADY_EXISTS = 4,
    // Something else holds it for now.
    PINFOLD_IN_USE = 5,
    // The caller lacks the permission.
    PINFOLD_PERMISSION_DENIED = 6,
    // This kernel or machine cannot do it.
    PINFOLD_UNSUPPORTED = 7,
    // The kernel gave something other than what was asked for.
    PINFOLD_NOT_GRANTED = 8,
    // A wait or a search reached its limit.
    PINFOLD_TIMED_OUT = 9,
    // Any other failure of the system, or a bug in pinfold.
    PINFOLD_SYSTEM = 10,
} pinfold_status;

// A kernel to place things on: this system's, or a simulated one.
typedef struct pinfold_backend pinfold_backend;

// Why a call failed.
typedef struct pinfold_error pinfold_error;

// The record of which job holds which CPUs, memory and devices of one machine.
typedef struct pinfold_ledger pinfold_ledger;

// What each task of a job gets. Tasks are numbered by rank, from 0.
typedef struct pinfold_plan pinfold_plan;

// A machine's CPUs, memory and devices at one moment.
typedef struct pinfold_topology pinfold_topology;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The error's kind; `PINFOLD_OK` for NULL.
pinfold_status pinfold_error_kind(const pinfold_error *error);

// The error's message in UTF-8, valid until the error is freed; an empty string for NULL.
//
// It is for people: it may have several lines, and changes between releases.
const char *pinfold_error_message(const pinfold_error *error);

// Frees an error.
void pinfold_error_free(pinfold_error *error);

// An empty ledger in memory, for a scheduler that is the only one on its machine.
pinfold_ledger *pinfold_ledger_new(pinfold_error **error);

// A ledger in files, which other processes and `pinfold run` share: the one at `path`, or for NULL
// the machine's.
//
// Its grants last until they are released, the handle is freed, or the process has ended. In a
// child of `fork`, freeing the handle or releasing through it does not end the parent's grants.
pinfold_ledger *pinfold_ledger_open(const char *path, pinfold_error **error);

// Plans a job on what no other job holds, and enters it in the ledger under `name`. `job` and the
// environment are read as by `pinfold_plan_new`. A job without a size takes all that is free.
//
// It does not wait for room. Without room the error is `PINFOLD_DOES_NOT_FIT`. With a ledger in
// files it is `PINFOLD_IN_USE` if the job would fit once others have ended, and the call can take
// up to 5 s while shared jobs of `pinfold run` move off the granted CPUs.
pinfold_plan *pinfold_ledger_admit(const pinfold_ledger *ledger,
                                   const pinfold_topology *topology,
                                   const char *name,
                                   const char *job,
                                   pinfold_error **error);

// Releases the job that was admitted through this handle under `name`. Its processes keep running.
pinfold_status pinfold_ledger_release(const pinfold_ledger *ledger,
                                      const char *name,
                                      pinfold_error **error);

// Frees a ledger, and releases the jobs that this process admitted through it.
void pinfold_ledger_free(pinfold_ledger *ledger);

// This system's backend.
//
// The first call records the process's affinity, and every later topology uses that. So a process
// that places itself can still plan for all the CPUs that it started with.
pinfold_backend *pinfold_backend_native(pinfold_error **error);

// A simulated Linux kernel on `topology`. Nothing that it is asked to do reaches this system.
pinfold_backend *pinfold_backend_simulated(const pinfold_topology *topology, pinfold_error **error);

// Frees a backend. What it placed stays placed.
void pinfold_backend_free(pinfold_backend *backend);

// Reads a backend's machine as it is now. It is quicker without `devices`, but only jobs that name
// no GPU or NIC can then be planned on it.
pinfold_topology *pinfold_topology_read(const pinfold_backend *backend,
                                        bool devices,
                                        pinfold_error **error);

// Loads a machine, with its devices, from any source that `pinfold -t` takes: the path of a
// capture, of hwloc's XML or of pinfold's JSON, or a description such as `"pack:2 core:8 pu:2"`.
pinfold_topology *pinfold_topology_load(const char *source, pinfold_error **error);

// Frees a topology.
void pinfold_topology_free(pinfold_topology *topology);

// Gives the calling thread a task's CPUs and memory policy, and reads both back. The threads and
// programs that it starts later inherit them, so call it between `fork` and `exec`. It creates no
// cgroup, so a job's `max_millicpus` is for the caller to enforce.
//
// If the kernel grants less than the plan says, the call undoes everything and fails. If `dropped`
// is not NULL, or the job has `best_effort`, the call instead keeps what was granted and succeeds.
// `*dropped` then gets an error that says what is missing, which the caller frees, or NULL if
// nothing is missing.
pinfold_status pinfold_place_thread(const pinfold_backend *backend,
                                    const pinfold_plan *plan,
                                    size_t rank,
                                    pinfold_error **dropped,
                                    pinfold_error **error);

// Gives a task's CPUs to every thread of the running process `pid`; 0 means this process.
// `dropped` is as for `pinfold_place_thread`.
//
// Linux cannot set the memory policy of a running process, so a policy that would change anything
// is not granted. With `dropped`, the process's pages are moved to the task's nodes instead.
pinfold_status pinfold_place_process(const pinfold_backend *backend,
                                     const pinfold_plan *plan,
                                     size_t rank,
                                     int pid,
                                     pinfold_error **dropped,
                                     pinfold_error **error);

// Plans a job that has the machine to itself. `job` is the text of a job file, TOML or JSON in
// UTF-8. If it does not fit, the error's message says what would.
//
// On a topology from `pinfold_topology_read` it reads the environment, and gives out only the GPUs
// that `CUDA_VISIBLE_DEVICES` and its like leave visible.
pinfold_plan *pinfold_plan_new(const pinfold_topology *topology,
                               const char *job,
                               pinfold_error **error);

// Stores the number of tasks in `count`.
pinfold_status pinfold_plan_task_count(const pinfold_plan *plan,
                                       size_t *count,
                                       pinfold_error **error);

// The plan's notes, one on each line: where it departs from what the job asked for. Show them to
// the user. Usually there are none.
pinfold_status pinfold_plan_notes(const pinfold_plan *plan,
                                  char *buffer,
                                  size_t size,
                                  size_t *needed,
                                  pinfold_error **error);

// The whole plan as JSON, with memory policies, roles and arenas. `pinfold check` reads it.
pinfold_status pinfold_plan_json(const pinfold_plan *plan,
                                 char *buffer,
                                 size_t size,
                                 size_t *needed,
                                 pinfold_error **error);

// Frees a plan. If a ledger granted it, the job stays in the ledger.
void pinfold_plan_free(pinfold_plan *plan);

// A task's CPUs as a cpulist, such as `"0-3,8"`. It is empty for an unbound task.
pinfold_status pinfold_task_cpulist(const pinfold_plan *plan,
                                    size_t rank,
                                    char *buffer,
                                    size_t size,
                                    size_t *needed,
                                    pinfold_error **error);

// A task's CPUs as a mask for `sched_setaffinity`. `mask` may point to a `cpu_set_t`. All `size`
// bytes are written. No bit is set for an unbound task.
pinfold_status pinfold_task_cpumask(const pinfold_plan *plan,
                                    size_t rank,
                                    unsigned long *mask,
                                    size_t size,
                                    size_t *needed,
                                    pinfold_error **error);

// The NUMA nodes that a task's memory should come from, as a list such as `"0-1"`.
pinfold_status pinfold_task_nodelist(const pinfold_plan *plan,
                                     size_t rank,
                                     char *buffer,
                                     size_t size,
                                     size_t *needed,
                                     pinfold_error **error);

// The same nodes as a mask for `mbind` and `set_mempolicy`. All `size` bytes are written. Pass
// those calls `8 * size + 1` as `maxnode`, since they read one bit fewer.
pinfold_status pinfold_task_nodemask(const pinfold_plan *plan,
                                     size_t rank,
                                     unsigned long *mask,
                                     size_t size,
                                     size_t *needed,
                                     pinfold_error **error);

// A task's GPUs as PCI addresses with commas between them, such as `"0000:13:00.0,0000:53:00.0"`.
// A partition of a GPU is `ADDRESS/N`. It is empty for a task without any.
pinfold_status pinfold_task_gpus(const pinfold_plan *plan,
                                 size_t rank,
                                 char *buffer,
                                 size_t size,
                                 size_t *needed,
                                 pinfold_error **error);

// A task's NICs, in the form of `pinfold_task_gpus`.
pinfold_status pinfold_task_nics(const pinfold_plan *plan,
                                 size_t rank,
                                 char *buffer,
                                 size_t size,
                                 size_t *needed,
                                 pinfold_error **error);

// The changes to make to this process's environment for a task, as strings one after another. Each
// ends in NUL, and an empty one ends the list. `NAME=VALUE` sets a variable, and `NAME` alone
// removes one. It reads the environment.
pinfold_status pinfold_task_variables(const pinfold_plan *plan,
                                      size_t rank,
                                      char *buffer,
                                      size_t size,
                                      size_t *needed,
                                      pinfold_error **error);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PINFOLD_H */
