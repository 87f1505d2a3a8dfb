/* A first-come, first-served scheduler that never gives a CPU to two jobs at once.
 *
 *   cc scheduler.c $(pkg-config --cflags --libs pinfold) -o scheduler
 *   ./scheduler                         # on this machine
 *   ./scheduler 'pack:2 core:2 pu:2'    # on a simulator of another
 */
#define _XOPEN_SOURCE 700
#include <err.h>
#include <pinfold.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { JOBS = 3, MAX_TASKS = 2 };
static struct job { const char *name, *spec; size_t tasks; pid_t pids[MAX_TASKS]; } queue[JOBS] = {
    {.name = "a", .spec = "tasks = 1\ncpus = 1"},
    {.name = "b", .spec = "tasks = 2\ncores = 1"},
    {.name = "c", .spec = "{\"tasks\": 1, \"cpus\": 1}"},
};
static pinfold_error *error;
static void check(bool ok) { if (!ok) errx(1, "%s", pinfold_error_message(error)); }
static void *checked(void *handle) { check(handle != NULL); return handle; }

static pid_t start(const pinfold_backend *backend, const pinfold_plan *plan, const char *name, size_t rank) {
    char cpus[4096], variables[65536];
    check(!pinfold_task_cpulist(plan, rank, cpus, sizeof cpus, NULL, &error));
    check(!pinfold_task_variables(plan, rank, variables, sizeof variables, NULL, &error));
    printf("%s: rank %zu on CPUs %s\n", name, rank, cpus);
    fflush(stdout);
    pid_t pid = fork();
    if (pid < 0) err(1, "fork");
    if (pid > 0) return pid;
    check(!pinfold_place_thread(backend, plan, rank, NULL, &error));
    for (char *entry = variables; *entry; entry += strlen(entry) + 1)
        if (strchr(entry, '=') ? putenv(entry) : unsetenv(entry)) err(1, "%s", entry);
    execlp("true", "true", (char *)NULL);
    err(127, "true");
}

static void finish(pinfold_ledger *ledger, const struct job *job) {
    int status, failed = 0;
    for (size_t rank = 0; rank < job->tasks; rank++) failed |= waitpid(job->pids[rank], &status, 0) < 0 || status;
    if (job->tasks) check(!pinfold_ledger_release(ledger, job->name, &error));
    printf("%s: %s\n", job->name, !job->tasks ? "too large for this machine" : failed ? "failed" : "done");
}

int main(int argc, char **argv) {
    pinfold_topology *other = argc > 1 ? checked(pinfold_topology_load(argv[1], &error)) : NULL;
    pinfold_backend *backend = checked(other ? pinfold_backend_simulated(other, &error) : pinfold_backend_native(&error));
    pinfold_topology *machine = checked(pinfold_topology_read(backend, false, &error));
    pinfold_ledger *ledger = checked(pinfold_ledger_new(&error));

    struct job *oldest = queue;
    for (struct job *job = queue; job < queue + JOBS; job++) {
        pinfold_plan *plan;
        while (!(plan = pinfold_ledger_admit(ledger, machine, job->name, job->spec, &error))) {
            check(pinfold_error_kind(error) == PINFOLD_DOES_NOT_FIT);
            pinfold_error_free(error);
            if (oldest == job) break; /* nothing is left to wait for */
            finish(ledger, oldest++);
        }
        if (plan) check(!pinfold_plan_task_count(plan, &job->tasks, &error));
        if (job->tasks > MAX_TASKS) errx(1, "%s has too many tasks", job->name);
        for (size_t rank = 0; rank < job->tasks; rank++) job->pids[rank] = start(backend, plan, job->name, rank);
        pinfold_plan_free(plan);
    }
    while (oldest < queue + JOBS) finish(ledger, oldest++);
    pinfold_ledger_free(ledger);
    pinfold_topology_free(machine);
    pinfold_topology_free(other);
    pinfold_backend_free(backend);
    return 0;
}
