/* The parcelport's logic, with no HPX in it.
 *
 * HPX's code may suspend, and resume on another thread, which no callback of libparcel's may do. So
 * callbacks only queue tasks, and poll() runs those once the library has returned. */
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <parcel/parcel.h>
#include <string>
#include <unordered_map>
#include <vector>

namespace libparcel_hpx
{

/* Memory that the port borrows, and what follows once it is handed back. */
struct transfer {
    std::vector<parcel_chunk> chunks;
    virtual ~transfer() = default;
    /* `failure` is NULL, or says why the bytes have not gone, or have not come. */
    virtual void finish(const char *failure) = 0;
};

/* One or more of the runtime's parcels, which travel as one of libparcel's. */
struct outgoing : transfer {
    parcel_peer to = 0;
    std::vector<char> body;
    bool is_counted = false; /* in transport::unsent */
    /* Fills the body and the chunks. */
    virtual void encode() = 0;
};

/* The runtime's side. Its functions, and those of a transfer, may suspend. */
struct receiver {
    virtual ~receiver() = default;
    /* `p` has its body, which lasts for the call, and its chunks' sizes. If there are chunks, it
     * returns a transfer that says where they go, and the body lasts until that has finished. */
    virtual std::unique_ptr<transfer> receive(const parcel *p) = 0;
    virtual void lose(parcel_peer peer, const std::string &why) = 0;
};

/* The constructor, start and close block, and may throw. */
class transport
{
  public:
    transport(); /* joins the job */
    ~transport();

    parcel_peer rank() const
    {
        return parcel_rank(port);
    }
    size_t ranks() const
    {
        return parcel_ranks(port);
    }

    void start(size_t workers, receiver &to);
    /* This thread's batch for `to`, to be added to and sent again; or NULL. */
    std::unique_ptr<outgoing> take_batch(parcel_peer to);
    /* If `may_grow`, a message that follows another to its peer stays as a batch until the next
     * poll. One that finds no room waits in the transport, and not on its sender's stack. */
    void send(std::unique_ptr<outgoing> message, bool may_grow);
    /* Returns whether it got anything done. */
    bool poll();
    /* For one thread to call now and then. It sends the batches of the workers that have not
     * polled since the last call. If none has, it makes progress, and returns whether one should.
     */
    bool progress_for_absent_workers();
    bool is_sending() const
    {
        return unsent > 0;
    }
    /* Collective. It needs the transport to itself, and drops whatever arrives meanwhile. */
    void close();

  private:
    struct task;
    struct queue;
    using task_ptr = std::unique_ptr<task>;

    static void take_parcel(parcel *p, void *self);
    static void take_event(const parcel_event *event, void *self);
    static void end_transfer(const parcel_error *error, void *ended);
    void enqueue(task_ptr work);
    void run(task_ptr work);
    void receive(task_ptr work);
    void count(outgoing &message);
    bool push(queue &lane);
    void encode_and_post(std::unique_ptr<outgoing> message);
    int post(outgoing &message, const parcel_completion &completion, parcel_error &error);
    bool try_to_lend(task_ptr &work);
    bool post_waiting();

    parcel_port *port;
    receiver *runtime = nullptr;
    std::vector<queue> queues; /* one for each lane */
    bool is_closing = false;
    std::atomic<size_t> unsent{0}; /* messages that are batches, wait for room, or are lent */
    std::mutex waiting_lock;
    std::unordered_map<parcel_peer, std::deque<task_ptr>> waiting;
    std::atomic<bool> has_waiting{false};
};

} // namespace libparcel_hpx
