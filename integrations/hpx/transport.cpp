/* Passes parcels between libparcel's callbacks and a runtime's tasks. No lock is held across a call
 * into the runtime, and any thread may use any queue, since the caller may then be on another. */
#include "transport.hpp"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <utility>

namespace libparcel_hpx
{

constexpr parcel_action action = 1;
constexpr int patience_ms = 300000;
constexpr size_t most_lanes = 64, least_channels = 8, tasks_per_poll = 64;
/* Up to this, a copy costs less than waiting to hear that the body has arrived. */
constexpr size_t largest_copied_body = 16384;

struct transport::task {
    enum kind_type { ARRIVED, FETCHED, SENT, LOST } kind;
    transport *owner;
    std::unique_ptr<parcel, decltype(&parcel_release)> kept{nullptr, parcel_release};
    std::unique_ptr<transfer> borrower;
    parcel_peer peer = PARCEL_NO_PEER;
    std::string failure;
    task(kind_type what, transport *of) : kind(what), owner(of)
    {
    }
};

struct alignas(64) transport::queue {
    std::mutex lock;
    std::deque<task_ptr> tasks;
    std::atomic<size_t> size{0}, polls{0};
    size_t polls_seen = 0;                              /* by progress_for_absent_workers */
    std::atomic<parcel_peer> last_peer{PARCEL_NO_PEER}; /* since the last poll */
    std::atomic<outgoing *> batch{nullptr};

    ~queue()
    {
        delete batch;
    }

    std::unique_ptr<outgoing> take_batch()
    {
        return std::unique_ptr<outgoing>(
            batch.load(std::memory_order_relaxed) ? batch.exchange(nullptr) : nullptr);
    }

    task_ptr take()
    {
        if (size.load(std::memory_order_relaxed) == 0)
            return nullptr;
        const std::lock_guard<std::mutex> held(lock);
        if (tasks.empty())
            return nullptr;
        task_ptr first = std::move(tasks.front());
        tasks.pop_front();
        size.store(tasks.size(), std::memory_order_relaxed);
        return first;
    }
};

static void check(int status, const parcel_error &error)
{
    if (status < 0)
        throw std::runtime_error(std::string("libparcel: ") + error.text);
}

/* ---- Starting and closing ---- */

transport::transport() : port(parcel_create())
{
    parcel_error error;
    if (!port)
        throw std::bad_alloc();
    const int status = parcel_join(port, patience_ms, &error);
    if (status < 0)
        parcel_close(port, 0, nullptr);
    check(status, error);
}

void transport::start(size_t workers, receiver &to)
{
    parcel_error error;
    const size_t lanes = std::min(workers, most_lanes);
    runtime = &to;
    if (!std::getenv("PARCEL_LANES")) {
        check(parcel_set(port, "lanes", std::to_string(lanes).c_str(), &error), error);
        check(parcel_set(port, "channels", std::to_string(std::max(lanes, least_channels)).c_str(),
                         &error),
              error);
    }
    check(parcel_set(port, "pollers", "0", &error), error); /* the workers poll */
    /* A task may compute for long after a send, and its worker polls only between tasks. */
    check(parcel_set(port, "auto_push", "on", &error), error);
    if (parcel_on_body(port, action, take_parcel, this) < 0 ||
        parcel_watch(port, take_event, this) < 0)
        throw std::bad_alloc();
    check(parcel_start(port, patience_ms, &error), error);
    char in_use[16];
    parcel_get(port, "lanes", in_use, sizeof in_use);
    queues = std::vector<queue>(std::stoul(in_use));
}

void transport::close()
{
    parcel_error error;
    is_closing = true;
    queues.clear(); /* the drain would wait for their kept parcels */
    check(parcel_close(std::exchange(port, nullptr), patience_ms, &error), error);
}

transport::~transport()
{
    is_closing = true;
    queues.clear();
    if (port)
        parcel_abort(port, "its runtime has ended early");
    parcel_close(port, 0, nullptr);
}

/* ---- Callbacks ---- */

void transport::enqueue(task_ptr work)
{
    if (is_closing)
        return;
    queue &own = queues[parcel_thread_channel(port)];
    const std::lock_guard<std::mutex> held(own.lock);
    own.tasks.push_back(std::move(work));
    own.size.store(own.tasks.size(), std::memory_order_relaxed);
}

void transport::take_parcel(parcel *p, void *self)
{
    auto work = std::make_unique<task>(task::ARRIVED, static_cast<transport *>(self));
    work->kept.reset(parcel_keep(p));
    if (!work->kept)
        parcel_abort(work->owner->port, "it has no memory for a parcel");
    else
        work->owner->enqueue(std::move(work));
}

void transport::take_event(const parcel_event *event, void *self)
{
    if (event->kind != PARCEL_EVENT_PEER_LOST)
        return;
    auto work = std::make_unique<task>(task::LOST, static_cast<transport *>(self));
    work->peer = event->peer;
    work->failure = event->error->text;
    static_cast<transport *>(self)->enqueue(std::move(work));
}

void transport::end_transfer(const parcel_error *error, void *ended)
{
    auto *work = static_cast<task *>(ended);
    if (error)
        work->failure = error->text;
    work->owner->enqueue(task_ptr(work));
}

/* ---- Sending ---- */

int transport::post(outgoing &message, const parcel_completion &completion, parcel_error &error)
{
    parcel_message described{};
    described.to = message.to;
    described.action = action;
    described.channel = parcel_thread_channel(port);
    described.body = message.body.data();
    described.body_size = message.body.size();
    described.chunks = message.chunks.data();
    described.chunk_count = message.chunks.size();
    described.completion = completion;
    return parcel_post(port, &described, 0, &error);
}

/* Takes `work` over, unless there is no room for it. */
bool transport::try_to_lend(task_ptr &work)
{
    parcel_error error;
    task *lent = work.release();
    const int status =
        post(static_cast<outgoing &>(*lent->borrower), {end_transfer, nullptr, lent}, error);
    if (status == PARCEL_EAGAIN)
        work.reset(lent);
    else if (status < 0)
        end_transfer(&error, lent);
    return status != PARCEL_EAGAIN;
}

void transport::count(outgoing &message)
{
    if (!std::exchange(message.is_counted, true))
        unsent++;
}

void transport::encode_and_post(std::unique_ptr<outgoing> message)
{
    parcel_error error;
    const parcel_peer to = message->to;
    message->encode();
    if (message->chunks.empty() && message->body.size() <= largest_copied_body &&
        post(*message, {}, error) == 0) {
        message->finish(nullptr);
        if (message->is_counted)
            unsent--;
        return;
    }
    count(*message);
    auto work = std::make_unique<task>(task::SENT, this);
    work->borrower = std::move(message);
    if (try_to_lend(work))
        return;
    const std::lock_guard<std::mutex> held(waiting_lock);
    waiting[to].push_back(std::move(work));
    has_waiting = true;
}

std::unique_ptr<outgoing> transport::take_batch(parcel_peer to)
{
    std::unique_ptr<outgoing> batch = queues[parcel_thread_channel(port)].take_batch();
    if (!batch || batch->to == to)
        return batch;
    encode_and_post(std::move(batch));
    return nullptr;
}

void transport::send(std::unique_ptr<outgoing> message, bool may_grow)
{
    queue &own = queues[parcel_thread_channel(port)];
    if (may_grow && own.last_peer.load(std::memory_order_relaxed) == message->to) {
        count(*message);
        message.reset(own.batch.exchange(message.release())); /* another thread may share a lane */
    } else {
        own.last_peer.store(message->to, std::memory_order_relaxed);
    }
    if (message)
        encode_and_post(std::move(message));
}

bool transport::push(queue &lane)
{
    std::unique_ptr<outgoing> batch = lane.take_batch();
    if (!batch)
        return false;
    encode_and_post(std::move(batch));
    return true;
}

bool transport::post_waiting()
{
    const std::unique_lock<std::mutex> held(waiting_lock, std::try_to_lock);
    bool has_posted = false;
    if (!held)
        return false;
    for (auto peer = waiting.begin(); peer != waiting.end();) {
        for (auto &works = peer->second; !works.empty() && try_to_lend(works.front());
             works.pop_front())
            has_posted = true;
        peer = peer->second.empty() ? waiting.erase(peer) : std::next(peer);
    }
    has_waiting = !waiting.empty();
    return has_posted;
}

/* ---- Tasks ---- */

void transport::receive(task_ptr work)
{
    parcel_error error;
    parcel *p = work->kept.get();
    /* The runtime may block on it until a later parcel comes, which must not wait for its credit.
     */
    if (parcel_chunk_count(p) == 0)
        parcel_detach(p);
    work->borrower = runtime->receive(p);
    if (!work->borrower)
        return;
    work->kind = task::FETCHED;
    const std::vector<parcel_chunk> &into = work->borrower->chunks;
    const parcel_completion completion = {end_transfer, nullptr, work.release()};
    if (parcel_fetch(p, into.data(), into.size(), &completion, &error) < 0)
        end_transfer(&error, completion.arg);
}

void transport::run(task_ptr work)
{
    if (work->kind == task::ARRIVED)
        return receive(std::move(work));
    if (work->kind == task::LOST)
        return runtime->lose(work->peer, work->failure);
    if (work->kind == task::FETCHED)
        parcel_detach(work->kept.get());
    work->borrower->finish(work->failure.empty() ? nullptr : work->failure.c_str());
    if (work->kind == task::SENT)
        unsent--;
}

/* Tasks are taken one at a time, so that one which suspends holds no other up. An idle worker looks
 * at another's queue, whose own worker may be busy for long. */
bool transport::poll()
{
    queue &own = queues[parcel_thread_channel(port)];
    const size_t turn = own.polls.load(std::memory_order_relaxed);
    own.polls.store(turn + 1, std::memory_order_relaxed);
    own.last_peer.store(PARCEL_NO_PEER, std::memory_order_relaxed);
    bool got_on = push(own);
    got_on |= parcel_progress(port, 0) > 0;
    if (has_waiting.load(std::memory_order_relaxed))
        got_on |= post_waiting();
    queue &other = queues[turn % queues.size()];
    for (size_t done = 0; done < tasks_per_poll; done++) {
        task_ptr work = own.take();
        if (!work && !got_on)
            work = other.take();
        if (!work)
            break;
        run(std::move(work));
        got_on = true;
    }
    return got_on || push(other);
}

bool transport::progress_for_absent_workers()
{
    bool has_any_polled = false;
    for (queue &lane : queues) {
        const size_t polls = lane.polls;
        if (std::exchange(lane.polls_seen, polls) == polls)
            push(lane);
        else
            has_any_polled = true;
    }
    if (has_any_polled)
        return false;
    const auto has_tasks = [](const queue &lane) { return lane.size > 0; };
    return parcel_progress(port, 0) > 0 || is_sending() ||
           std::any_of(queues.begin(), queues.end(), has_tasks);
}

} // namespace libparcel_hpx
