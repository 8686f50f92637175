/* HPX's threading in small: tasks on 32 KiB stacks with guard pages, which share a run queue, and
 * so resume on whichever thread is free. */
#pragma once

#include <atomic>
#include <cstdlib>
#include <deque>
#include <functional>
#include <mutex>
#include <sys/mman.h>
#include <thread>
#include <ucontext.h>
#include <vector>

class fibers
{
  public:
    std::atomic<size_t> migrations{0};

    void spawn(std::function<void()> work)
    {
        auto *made = new fiber{std::move(work)};
        made->memory = static_cast<char *>(
            mmap(nullptr, guard_size + stack_size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
        if (mprotect(made->memory + guard_size, stack_size, PROT_READ | PROT_WRITE) != 0 ||
            getcontext(&made->context) != 0)
            std::abort();
        made->context.uc_stack = {made->memory + guard_size, 0, stack_size};
        makecontext(&made->context, enter, 0);
        living++;
        make_ready(made);
    }

    static void yield()
    {
        fiber *self = current();
        swapcontext(&self->context, self->worker);
    }

    /* Returns once every task has ended. */
    void run(size_t workers)
    {
        std::vector<std::thread> threads(workers);
        for (std::thread &thread : threads)
            thread = std::thread([this] { work(); });
        for (std::thread &thread : threads)
            thread.join();
    }

  private:
    static constexpr size_t guard_size = 65536, stack_size = 32768;

    struct fiber {
        std::function<void()> work;
        char *memory = nullptr;
        ucontext_t context{}, *worker = nullptr;
        bool has_ended = false;
    };

    /* Never inlined, since the thread may have changed since the last call. */
    __attribute__((noinline)) static fiber *&current()
    {
        static thread_local fiber *running;
        __asm__ volatile("" ::: "memory");
        return running;
    }

    static void enter()
    {
        current()->work();
        current()->has_ended = true;
        yield();
    }

    void make_ready(fiber *task)
    {
        const std::lock_guard<std::mutex> held(lock);
        ready.push_back(task);
    }

    fiber *take()
    {
        const std::lock_guard<std::mutex> held(lock);
        fiber *first = ready.empty() ? nullptr : ready.front();
        if (first)
            ready.pop_front();
        return first;
    }

    void work()
    {
        ucontext_t own{};
        for (; living > 0; std::this_thread::yield()) {
            fiber *task = current() = take();
            if (!task)
                continue;
            migrations += task->worker && task->worker != &own;
            task->worker = &own;
            swapcontext(&own, &task->context);
            if (!task->has_ended) {
                make_ready(task);
                continue;
            }
            munmap(task->memory, guard_size + stack_size);
            delete task;
            living--;
        }
    }

    std::mutex lock;
    std::deque<fiber *> ready;
    std::atomic<size_t> living{0};
};
