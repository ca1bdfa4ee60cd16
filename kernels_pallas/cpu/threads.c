// The kernels' helper threads.
//
// A small model's matmul takes about as long as waking a thread does, so a helper stays awake from one call to the
// next. It yields its core to any thread that wants it meanwhile, and no call waits for a helper to arrive: the caller
// takes over the tasks of one that is late.
#define _GNU_SOURCE
#include "threads.h"

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

#define MOST_THREADS 256
#define AWAKE_NANOSECONDS 300000

typedef struct {
    _Alignas(128) _Atomic int64_t next;  // on a cache line of its own
    int64_t end;
} Share;

static struct {
    Task *task;
    const void *context;
    fenv_t rounding;  // XLA's threads flush subnormals to zero, and results must not depend on the thread.
    int threads;
    Share shares[MOST_THREADS];
} job;

static pthread_mutex_t caller = PTHREAD_MUTEX_INITIALIZER;  // held by the thread whose job it is
static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake_up = PTHREAD_COND_INITIALIZER;
static _Atomic uint64_t jobs_posted;
static atomic_bool is_open;
static atomic_int working, sleeping;
static int wanted_threads = 1, started_threads = 1;

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

// Its own share first, and then what is left of the others'.
static void work(int thread) {
    for (int offset = 0; offset < job.threads; offset++) {
        Share *share = &job.shares[(thread + offset) % job.threads];
        for (int64_t index; share->next < share->end && (index = share->next++) < share->end;)
            job.task(job.context, index);
    }
}

static void wait_for_job_after(uint64_t seen) {
    for (int64_t until = nanoseconds() + AWAKE_NANOSECONDS; nanoseconds() < until; sched_yield())
        if (jobs_posted != seen) return;
    pthread_mutex_lock(&sleep_lock);
    sleeping++;
    while (jobs_posted == seen) pthread_cond_wait(&wake_up, &sleep_lock);
    sleeping--;
    pthread_mutex_unlock(&sleep_lock);
}

static void *help(void *number) {
    int thread = (int)(intptr_t)number;
    for (;;) {
        uint64_t seen = jobs_posted;
        working++;  // First, so that a job that is seen open stays until we leave.
        if (is_open && thread < job.threads) {
            fesetenv(&job.rounding);
            work(thread);
        }
        working--;
        wait_for_job_after(seen);
    }
    return NULL;
}

static void start_helpers(void) {
    for (; started_threads < wanted_threads; started_threads++) {
        pthread_t helper;
        if (pthread_create(&helper, NULL, help, (void *)(intptr_t)started_threads)) {
            wanted_threads = started_threads;
            return;
        }
        pthread_detach(helper);
    }
}

// Counting the caller's.
void spectre_set_threads(int count) {
    pthread_mutex_lock(&caller);
    wanted_threads = count < 1 ? 1 : count > MOST_THREADS ? MOST_THREADS : count;
    pthread_mutex_unlock(&caller);
}

void parallel_for(Task *task, const void *context, int64_t count) {
    // Virtual devices call at the same time. Then the cores are busy anyway.
    if (count < 2 || pthread_mutex_trylock(&caller)) {
        for (int64_t index = 0; index < count; index++) task(context, index);
        return;
    }
    start_helpers();
    job.task = task;
    job.context = context;
    job.threads = count < wanted_threads ? (int)count : wanted_threads;
    fegetenv(&job.rounding);
    for (int thread = 0; thread < job.threads; thread++) {
        job.shares[thread].next = count * thread / job.threads;
        job.shares[thread].end = count * (thread + 1) / job.threads;
    }
    is_open = true;
    jobs_posted++;
    if (sleeping) {
        pthread_mutex_lock(&sleep_lock);
        pthread_cond_broadcast(&wake_up);
        pthread_mutex_unlock(&sleep_lock);
    }
    work(0);
    is_open = false;
    while (working) sched_yield();
    pthread_mutex_unlock(&caller);
}
