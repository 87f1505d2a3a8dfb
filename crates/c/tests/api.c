/* The library as C sees it. `cargo xtask c test` runs this in a scratch directory with fixtures/. */
#define _GNU_SOURCE
#include <err.h>
#include <pinfold.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define CHECK(condition) check(condition, __LINE__, #condition)
/* The call failed with this kind, and its message has these words. */
#define FAILS(status, kind, words) failed((status) == (kind), kind, words, __LINE__)
#define IS_NULL(handle, kind, words) failed(!(handle), kind, words, __LINE__)

typedef pinfold_status text_reader(const pinfold_plan *, size_t, char *, size_t, size_t *, pinfold_error **);
typedef pinfold_status mask_reader(const pinfold_plan *, size_t, unsigned long *, size_t, size_t *, pinfold_error **);

static const char TWO_NODES[] = "pack:2 numa:1 core:4 pu:1";
static const char ONE_CPU[] = "tasks = 1\ncpus = 1";
static pinfold_error *error;

static void check(bool ok, int line, const char *what) {
    if (!ok) errx(1, "api.c:%d: %s (last error: %s)", line, what, pinfold_error_message(error));
}

static void failed(bool did, pinfold_status kind, const char *words, int line) {
    check(did && pinfold_error_kind(error) == kind, line, "not the failure that was expected");
    check(strstr(pinfold_error_message(error), words), line, words);
    pinfold_error_free(error);
    error = NULL;
}

/* The topology is freed before the plan is read, so valgrind sees if a plan borrows from it. */
static pinfold_plan *plan_on(const char *source, const char *job) {
    pinfold_topology *machine = pinfold_topology_load(source, &error);
    CHECK(machine);
    pinfold_plan *plan = pinfold_plan_new(machine, job, &error);
    CHECK(plan);
    pinfold_topology_free(machine);
    return plan;
}

static const char *text(text_reader *reader, const pinfold_plan *plan, size_t rank) {
    static char buffer[4096];
    CHECK(reader(plan, rank, buffer, sizeof buffer, NULL, &error) == PINFOLD_OK);
    return buffer;
}

static bool gives(text_reader *reader, const pinfold_plan *plan, size_t rank, const char *expected) {
    return strcmp(text(reader, plan, rank), expected) == 0;
}

static bool has_variable(const pinfold_plan *plan, size_t rank, const char *wanted) {
    for (const char *entry = text(pinfold_task_variables, plan, rank); *entry; entry += strlen(entry) + 1)
        if (strcmp(entry, wanted) == 0) return true;
    return false;
}

static void tasks_have_cpus_nodes_devices_and_variables(void) {
    size_t count = 0;
    pinfold_plan *plan = plan_on("fixtures/machines/gpu4-switched.json", "{\"gpus\": 2, \"nics\": 1}");
    CHECK(!pinfold_plan_task_count(plan, &count, &error) && count == 2);
    CHECK(gives(pinfold_task_cpulist, plan, 1, "8-15,24-31"));
    CHECK(gives(pinfold_task_nodelist, plan, 1, "1"));
    CHECK(gives(pinfold_task_gpus, plan, 1, "0000:93:00.0,0000:d3:00.0"));
    CHECK(gives(pinfold_task_nics, plan, 1, "0000:94:00.0"));
    CHECK(has_variable(plan, 1, "CUDA_VISIBLE_DEVICES=2,3") && has_variable(plan, 1, "PINFOLD_RANK=1"));
    pinfold_plan_free(plan);

    plan = plan_on("fixtures/machines/apu-partitioned.json", "tasks = 2\ngpus = 1");
    CHECK(gives(pinfold_task_gpus, plan, 1, "0000:02:00.0/1") && gives(pinfold_task_nics, plan, 1, ""));
    CHECK(has_variable(plan, 1, "HIP_VISIBLE_DEVICES=1") && has_variable(plan, 1, "ROCR_VISIBLE_DEVICES"));
    pinfold_plan_free(plan);

    char buffer[4096];
    plan = plan_on(TWO_NODES, "\xef\xbb\xbftasks = 1\r\nbind = 'none'\r\n");
    CHECK(gives(pinfold_task_cpulist, plan, 0, ""));
    CHECK(!pinfold_plan_notes(plan, buffer, sizeof buffer, NULL, &error) && !*buffer);
    CHECK(!pinfold_plan_json(plan, buffer, sizeof buffer, NULL, &error) && strstr(buffer, "\"cpus\":null"));
    pinfold_plan_free(plan);

    plan = plan_on(TWO_NODES, "tasks = 1\nshare_devices = true");
    CHECK(!pinfold_plan_notes(plan, buffer, sizeof buffer, NULL, &error) && strstr(buffer, "share_devices"));
    pinfold_plan_free(plan);
}

static void only_a_backends_machine_follows_the_gpu_variables(void) {
    CHECK(!setenv("CUDA_VISIBLE_DEVICES", "3", 1));
    pinfold_topology *described = pinfold_topology_load("fixtures/machines/gpu4-switched.json", &error);
    pinfold_backend *backend = pinfold_backend_simulated(described, &error);
    pinfold_topology *own = pinfold_topology_read(backend, true, &error);
    pinfold_plan *all = pinfold_plan_new(described, "gpus = 1", &error);
    pinfold_plan *visible = pinfold_plan_new(own, "gpus = 1", &error);
    CHECK(gives(pinfold_task_gpus, all, 0, "0000:13:00.0"));
    CHECK(gives(pinfold_task_gpus, visible, 0, "0000:d3:00.0"));
    CHECK(has_variable(visible, 0, "CUDA_VISIBLE_DEVICES=3"));
    CHECK(!unsetenv("CUDA_VISIBLE_DEVICES"));
    pinfold_plan_free(all), pinfold_plan_free(visible);
    pinfold_topology_free(described), pinfold_topology_free(own);
    pinfold_backend_free(backend);
}

/* Buffers come from malloc at their exact size, so valgrind sees a byte too many or too few. */
static void a_null_or_short_buffer_tells_its_size(void) {
    text_reader *const readers[] = {pinfold_task_cpulist, pinfold_task_nodelist, pinfold_task_gpus,
                                    pinfold_task_nics, pinfold_task_variables};
    pinfold_plan *plan = plan_on("fixtures/machines/gpu4-switched.json", "gpus = 2");
    for (size_t i = 0; i < COUNT(readers); i++) {
        size_t size = 0, needed = 0;
        FAILS(readers[i](plan, 0, NULL, 1 << 20, &size, &error), PINFOLD_INVALID_INPUT, "NULL");
        char *buffer = malloc(size);
        if (!buffer) abort();
        *buffer = '?';
        FAILS(readers[i](plan, 0, buffer, size - 1, &needed, &error), PINFOLD_INVALID_INPUT, "bytes");
        CHECK(needed == size && *buffer == '?');
        CHECK(!readers[i](plan, 0, buffer, size, &needed, &error) && needed == size && !buffer[size - 1]);
        FAILS(readers[i](plan, 2, buffer, size, &needed, &error), PINFOLD_INVALID_INPUT, "no rank 2");
        CHECK(needed == 0);
        FAILS(readers[i](NULL, 0, buffer, size, NULL, &error), PINFOLD_INVALID_INPUT, "`plan` is NULL");
        CHECK(readers[i](plan, (size_t)-1, buffer, size, NULL, NULL) == PINFOLD_INVALID_INPUT);
        free(buffer);
    }
    pinfold_plan_free(plan);
}

/* glibc's macros are the judge of where a bit belongs. */
static void check_mask(mask_reader *reader, const pinfold_plan *plan, size_t id) {
    size_t needed = 0, size = CPU_ALLOC_SIZE(id + 1), roomy = size + 2 * sizeof(long);
    unsigned long *mask = malloc(roomy);
    if (!mask) abort();
    memset(mask, 0xff, roomy);
    FAILS(reader(plan, 0, NULL, roomy, &needed, &error), PINFOLD_INVALID_INPUT, "NULL");
    CHECK(needed == size);
    FAILS(reader(plan, 0, mask, size - 1, &needed, &error), PINFOLD_INVALID_INPUT, "bytes");
    CHECK(needed == size && mask[0] == ~0UL);
    CHECK(!reader(plan, 0, mask, size, NULL, &error) && mask[size / sizeof(long)] == ~0UL);
    CHECK(!reader(plan, 0, mask, roomy, &needed, &error) && needed == size);
    CHECK(CPU_ISSET_S(id, roomy, (cpu_set_t *)mask) && CPU_COUNT_S(roomy, (cpu_set_t *)mask) == 1);
    free(mask);
}

static void masks_have_any_width(void) {
    const size_t cpus[] = {0, 63, 64, 1023, 1024, 2047};
    pinfold_topology *machine = pinfold_topology_load("numa:128 core:16 pu:1", &error);
    for (size_t i = 0; i < COUNT(cpus); i++) {
        char job[64];
        snprintf(job, sizeof job, "cpu_list = ['%zu']", cpus[i]);
        pinfold_plan *plan = pinfold_plan_new(machine, job, &error);
        check_mask(pinfold_task_cpumask, plan, cpus[i]);
        check_mask(pinfold_task_nodemask, plan, cpus[i] / 16);
        pinfold_plan_free(plan);
    }
    pinfold_topology_free(machine);
}

static void bad_arguments_are_errors(void) {
    const pinfold_status invalid = PINFOLD_INVALID_INPUT;
    size_t count;
    pinfold_topology *machine = pinfold_topology_load(TWO_NODES, NULL);
    pinfold_backend *backend = pinfold_backend_simulated(machine, NULL);
    pinfold_ledger *ledger = pinfold_ledger_new(NULL);
    pinfold_plan *plan = pinfold_plan_new(machine, ONE_CPU, NULL);

    IS_NULL(pinfold_backend_simulated(NULL, &error), invalid, "`topology` is NULL");
    IS_NULL(pinfold_topology_read(NULL, true, &error), invalid, "`backend` is NULL");
    IS_NULL(pinfold_topology_load(NULL, &error), invalid, "`source` is NULL");
    IS_NULL(pinfold_topology_load("pack:2 kore:2", &error), invalid, "kore");
    IS_NULL(pinfold_topology_load("missing\xff.xml", &error), PINFOLD_NOT_FOUND, "missing");
    IS_NULL(pinfold_plan_new(NULL, ONE_CPU, &error), invalid, "`topology` is NULL");
    IS_NULL(pinfold_plan_new(machine, NULL, &error), invalid, "`job` is NULL");
    IS_NULL(pinfold_plan_new(machine, "", &error), invalid, "empty");
    IS_NULL(pinfold_plan_new(machine, "# \xe9\ntasks = 1", &error), invalid, "not UTF-8 at byte 2");
    IS_NULL(pinfold_plan_new(machine, "tasks = 1\ncoers = 1", &error), invalid, "line 2");
    IS_NULL(pinfold_plan_new(machine, "{\"tasks\": 1", &error), invalid, "JSON");
    IS_NULL(pinfold_plan_new(machine, "tasks = 0", &error), invalid, "tasks");
    IS_NULL(pinfold_plan_new(machine, "tasks = 3\ncores = 3", &error), PINFOLD_DOES_NOT_FIT, "would fit");
    FAILS(pinfold_plan_task_count(NULL, &count, &error), invalid, "`plan` is NULL");
    FAILS(pinfold_plan_task_count(plan, NULL, &error), invalid, "`count` is NULL");
    FAILS(pinfold_plan_json(plan, NULL, 0, NULL, &error), invalid, "bytes");
    FAILS(pinfold_plan_notes(NULL, NULL, 0, NULL, &error), invalid, "`plan` is NULL");
    FAILS(pinfold_task_cpumask(NULL, 0, NULL, 0, NULL, &error), invalid, "`plan` is NULL");
    IS_NULL(pinfold_ledger_open("", &error), invalid, "path");
    IS_NULL(pinfold_ledger_admit(NULL, machine, "a", ONE_CPU, &error), invalid, "`ledger` is NULL");
    IS_NULL(pinfold_ledger_admit(ledger, NULL, "a", ONE_CPU, &error), invalid, "`topology` is NULL");
    IS_NULL(pinfold_ledger_admit(ledger, machine, NULL, ONE_CPU, &error), invalid, "`name` is NULL");
    IS_NULL(pinfold_ledger_admit(ledger, machine, "\xc3", ONE_CPU, &error), invalid, "`name` is not UTF-8");
    IS_NULL(pinfold_ledger_admit(ledger, machine, "a", NULL, &error), invalid, "`job` is NULL");
    FAILS(pinfold_ledger_release(NULL, "a", &error), invalid, "`ledger` is NULL");
    FAILS(pinfold_ledger_release(ledger, NULL, &error), invalid, "`name` is NULL");
    FAILS(pinfold_place_thread(NULL, plan, 0, NULL, &error), invalid, "`backend` is NULL");
    FAILS(pinfold_place_thread(backend, NULL, 0, NULL, &error), invalid, "`plan` is NULL");
    FAILS(pinfold_place_thread(backend, plan, 1, NULL, &error), invalid, "no rank 1");
    FAILS(pinfold_place_process(backend, plan, 0, -1, NULL, &error), invalid, "-1");
    FAILS(pinfold_place_process(backend, plan, 0, 4242, NULL, &error), PINFOLD_NOT_FOUND, "");
    CHECK(!pinfold_plan_new(machine, "tasks =", NULL));

    CHECK(pinfold_error_kind(NULL) == PINFOLD_OK && !*pinfold_error_message(NULL));
    pinfold_error_free(NULL), pinfold_backend_free(NULL), pinfold_topology_free(NULL);
    pinfold_plan_free(NULL), pinfold_ledger_free(NULL);
    pinfold_backend_free(backend), pinfold_topology_free(machine);
    pinfold_plan_free(plan), pinfold_ledger_free(ledger);
}

static bool admits(const pinfold_ledger *ledger, const pinfold_topology *machine, const char *name, const char *cpus) {
    pinfold_plan *plan = pinfold_ledger_admit(ledger, machine, name, "tasks = 1\ncores = 4", &error);
    bool right = plan && gives(pinfold_task_cpulist, plan, 0, cpus);
    pinfold_plan_free(plan);
    return right;
}

/* `first` and `second` are one ledger. */
static void check_ledger(const pinfold_ledger *first, const pinfold_ledger *second, pinfold_status when_full) {
    pinfold_topology *machine = pinfold_topology_load(TWO_NODES, &error);
    CHECK(admits(first, machine, "a", "0-3"));
    IS_NULL(pinfold_ledger_admit(second, machine, "a", ONE_CPU, &error), PINFOLD_ALREADY_EXISTS, "\"a\"");
    CHECK(admits(second, machine, "b", "4-7"));
    IS_NULL(pinfold_ledger_admit(second, machine, "c", ONE_CPU, &error), when_full, "");
    CHECK(!pinfold_ledger_release(first, "a", &error));
    FAILS(pinfold_ledger_release(first, "a", &error), PINFOLD_NOT_FOUND, "\"a\"");
    CHECK(admits(second, machine, "c", "0-3"));
    pinfold_topology_free(machine);
}

static void ledgers_keep_jobs_apart(void) {
    pinfold_ledger *first = pinfold_ledger_new(&error), *second;
    check_ledger(first, first, PINFOLD_DOES_NOT_FIT);
    pinfold_ledger_free(first);

    first = pinfold_ledger_open("ledger\xff", &error);
    second = pinfold_ledger_open("./ledger\xff", &error);
    check_ledger(first, second, PINFOLD_IN_USE);

    int status;
    pid_t child = fork();
    if (child == 0) {
        CHECK(!pinfold_ledger_release(second, "b", &error));
        pinfold_ledger_free(second);
        execlp("true", "true", (char *)NULL);
        _exit(127);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    pinfold_topology *machine = pinfold_topology_load(TWO_NODES, &error);
    IS_NULL(pinfold_ledger_admit(first, machine, "d", ONE_CPU, &error), PINFOLD_IN_USE, "holds CPUs 4-7");
    pinfold_ledger_free(second);

    /* Nothing would move a fractional job off CPUs that were granted later. */
    second = pinfold_ledger_new(&error);
    IS_NULL(pinfold_ledger_admit(second, machine, "f", "millicpus = 500", &error), PINFOLD_UNSUPPORTED, "millicpus");
    pinfold_ledger_free(second);
    pinfold_plan_free(pinfold_ledger_admit(first, machine, "f", "millicpus = 500", &error));
    IS_NULL(pinfold_ledger_admit(first, machine, "d", ONE_CPU, &error), PINFOLD_IN_USE, "");
    CHECK(!pinfold_ledger_release(first, "f", &error));

    char directory[2048], variable[4096];
    CHECK(getcwd(directory, sizeof directory));
    snprintf(variable, sizeof variable, "PINFOLD_LEDGER=%s/ledger\xff", directory);
    pinfold_plan *plan = pinfold_ledger_admit(first, machine, "d", "tasks = 1\ncores = 8", &error);
    CHECK(has_variable(plan, 0, "PINFOLD_JOB=d") && has_variable(plan, 0, variable));
    pinfold_plan_free(plan);
    pinfold_ledger_free(first);

    /* This only reads the machine's ledger. */
    first = pinfold_ledger_open(NULL, &error);
    IS_NULL(pinfold_ledger_admit(first, machine, "e", ONE_CPU, &error), PINFOLD_INVALID_INPUT, "native");
    pinfold_ledger_free(first);
    pinfold_topology_free(machine);
}

struct admission { const pinfold_ledger *ledger; const pinfold_topology *machine; char name[2]; };

static void *admit(void *argument) {
    const struct admission *asked = argument;
    return pinfold_ledger_admit(asked->ledger, asked->machine, asked->name, ONE_CPU, NULL);
}

static void threads_share_handles(void) {
    pinfold_ledger *ledger = pinfold_ledger_new(&error);
    pinfold_topology *machine = pinfold_topology_load(TWO_NODES, &error);
    struct admission asked[8];
    pthread_t threads[COUNT(asked)];
    unsigned long all = 0, mask = 0;
    for (size_t i = 0; i < COUNT(asked); i++) {
        asked[i] = (struct admission){ledger, machine, {(char)('a' + i), 0}};
        CHECK(!pthread_create(&threads[i], NULL, admit, &asked[i]));
    }
    for (size_t i = 0; i < COUNT(asked); i++) {
        void *plan = NULL;
        CHECK(!pthread_join(threads[i], &plan));
        CHECK(!pinfold_task_cpumask(plan, 0, &mask, sizeof mask, NULL, &error));
        all |= mask;
        pinfold_plan_free(plan);
    }
    CHECK(all == 0xff);
    pinfold_ledger_free(ledger), pinfold_topology_free(machine);
}

static void less_than_the_plan_is_an_error_unless_the_caller_takes_it(void) {
    pinfold_topology *machine = pinfold_topology_load(TWO_NODES, &error);
    pinfold_backend *backend = pinfold_backend_simulated(machine, &error);
    pinfold_plan *bound = plan_on(TWO_NODES, "tasks = 2\nmem_policy = 'bind'");
    pinfold_plan *too_wide = plan_on("core:16 pu:1", "tasks = 1");
    pinfold_error *dropped = (pinfold_error *)&dropped;

    CHECK(!pinfold_place_thread(backend, bound, 1, &dropped, &error) && !dropped);
    FAILS(pinfold_place_thread(backend, too_wide, 0, NULL, &error), PINFOLD_NOT_GRANTED, "0-15");
    CHECK(!pinfold_place_thread(backend, too_wide, 0, &dropped, &error));
    CHECK(pinfold_error_kind(dropped) == PINFOLD_NOT_GRANTED);
    pinfold_error_free(dropped);
    FAILS(pinfold_place_process(backend, bound, 0, 0, NULL, &error), PINFOLD_UNSUPPORTED, "running");
    CHECK(!pinfold_place_process(backend, bound, 0, 0, &dropped, &error));
    CHECK(strstr(pinfold_error_message(dropped), "memory policy dropped"));
    pinfold_error_free(dropped);
    pinfold_plan_free(bound), pinfold_plan_free(too_wide);
    pinfold_backend_free(backend), pinfold_topology_free(machine);
}

static bool has_affinity(pid_t pid, const pinfold_plan *plan) {
    unsigned long planned[128], actual[COUNT(planned)] = {0};
    CHECK(!pinfold_task_cpumask(plan, 0, planned, sizeof planned, NULL, &error));
    CHECK(!sched_getaffinity(pid, sizeof actual, (cpu_set_t *)actual));
    return memcmp(planned, actual, sizeof actual) == 0;
}

static void the_kernel_has_what_was_placed(void) {
    pinfold_backend *backend = pinfold_backend_native(&error);
    pinfold_topology *machine = pinfold_topology_read(backend, true, &error);
    pinfold_plan *one = pinfold_plan_new(machine, ONE_CPU, &error);
    int pipe_ends[2];
    CHECK(!pipe(pipe_ends));
    pid_t child = fork();
    if (child == 0) {
        dup2(pipe_ends[0], 0), close(pipe_ends[1]);
        execlp("cat", "cat", (char *)NULL);
        _exit(127);
    }
    CHECK(child > 0 && !pinfold_place_process(backend, one, 0, child, NULL, &error) && has_affinity(child, one));
    close(pipe_ends[0]), close(pipe_ends[1]);
    CHECK(waitpid(child, NULL, 0) == child);
    CHECK(!pinfold_place_thread(backend, one, 0, NULL, &error) && has_affinity(0, one));

    /* Placing itself has not shrunk the caller's machine. */
    pinfold_topology *later = pinfold_topology_read(backend, false, &error);
    pinfold_plan *all = pinfold_plan_new(machine, "tasks = 1", &error);
    pinfold_plan *all_later = pinfold_plan_new(later, "tasks = 1", &error);
    CHECK(!pinfold_place_process(backend, all_later, 0, 0, NULL, &error) && has_affinity(0, all));
    pinfold_plan_free(one), pinfold_plan_free(all), pinfold_plan_free(all_later);
    pinfold_topology_free(machine), pinfold_topology_free(later);
    pinfold_backend_free(backend);
}

int main(void) {
    tasks_have_cpus_nodes_devices_and_variables();
    only_a_backends_machine_follows_the_gpu_variables();
    a_null_or_short_buffer_tells_its_size();
    masks_have_any_width();
    bad_arguments_are_errors();
    ledgers_keep_jobs_apart();
    threads_share_handles();
    less_than_the_plan_is_an_error_unless_the_caller_takes_it();
    the_kernel_has_what_was_placed();
    CHECK(!error);
    return 0;
}
