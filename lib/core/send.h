/* What the files that send call in each other. */
#pragma once

#include "core/op.h"

/* send.c. `action` replaces the message's. `call` is the id of a request, or of the call that a
 * reply answers. */
int send_on_stream(struct stream *stream, const parcel_message *message, parcel_action action,
                   uint64_t call, parcel_error *error);

/* Sends a body that is copied, and leaves the lock. */
int send_body(struct stream *stream, parcel_action action, const void *body, size_t size);

/* Whether it is only a body, which is copied, and has none of `flags`. */
static inline bool message_is_bare(const parcel_message *message, uint64_t flags)
{
    return !(message->chunk_count | (message->flags & flags) | message->reserved |
             (uintptr_t)message->completion.done | (uintptr_t)message->completion.release);
}

static inline size_t outbox_room(const struct outbox *outbox)
{
    return (size_t)(outbox->end - outbox->cursor);
}

/* The open packet must have the room. It is due to leave already. */
static inline unsigned char *outbox_append(struct outbox *outbox, size_t size)
{
    outbox->parcels++;
    outbox->cursor += size;
    return outbox->cursor - size;
}

/* Returns a living stream, with its lane's lock; or NULL, unless both are there for the taking. */
static IN_LINE struct stream *send_enter(struct context *context, parcel_peer to, uint32_t channel,
                                         parcel_action action)
{
    struct lane *lane = channel == 0 ? context->lanes : lane_of_channel(context, channel);
    if (unlikely(!biased_lock_enter_as_owner(&lane->lock)))
        return NULL;
    struct stream *stream = stream_find(lane, to, channel, stream_kind_of(action));
    if (likely(stream && peer_lives(stream->peer)))
        return stream;
    biased_lock_leave_as_owner(&lane->lock);
    return NULL;
}

/* Leaves the lock if it succeeds. A batch that is open has woken any sleeper. */
static IN_LINE bool send_words_into_batch(struct stream *stream, parcel_action action,
                                          const void *body, size_t size)
{
    size_t record_size = wire_short_size(0, size);
    if (!is_a_few_words(size) || record_size > outbox_room(&stream->outbox))
        return false;
    wire_write_short(outbox_append(&stream->outbox, record_size), action, 0, body, size, NULL);
    stream->lane->counters.of[PARCELS_SENT]++;
    biased_lock_leave_as_owner(&stream->lane->lock);
    return true;
}

static IN_LINE bool send_into_batch(struct stream *stream, parcel_action action, const void *body,
                                    size_t size)
{
    return likely(size == sizeof(uint64_t))
               ? send_words_into_batch(stream, action, body, sizeof(uint64_t))
               : send_words_into_batch(stream, action, body, size);
}

/* A piece that ends a packet, and is sent from where it lies. */
struct tail {
    struct link_piece piece;
    struct packet *packet;
};

/* outbox.c */
void outbox_init(struct stream *stream);
void outbox_abandon(struct stream *stream);
/* Room in the open packet or a new one. `written` leaves out any tail. A parcel with an `admitted`
 * reservation is not refused. Fails with EAGAIN or ENOMEM; or else outbox_commit must follow. */
int outbox_reserve(struct stream *stream, size_t record_size, size_t written,
                   const struct reservation *admitted, unsigned char **record);
void outbox_commit(struct stream *stream, size_t written, struct tail *tail, bool leaves_at_once);
/* For a record that the peer will ignore: returns its tail now, unless the link has had it. */
void outbox_return_tail(struct tail *tail);
/* Posts the acks and control messages that are due, ahead of any parcels. */
void outbox_post_answers(struct stream *stream);
/* Posts all that can go now; or the packets of parcels, as far as `stop`, which may be NULL. */
void outbox_pump(struct stream *stream);
bool outbox_post_queue(struct stream *stream, const struct packet *stop);
/* What follows a packet that has more than parcels, or that stays in this lane. */
void outbox_after_post(struct stream *stream, size_t controls);
/* Whether the peer has so many of the connection's packets. If not, the second asks it, once, to
 * say so soon. */
bool outbox_is_delivered(const struct stream *stream, uint32_t packets);
bool outbox_confirm_delivery(struct stream *stream, uint32_t packets);
/* A control message cannot be allowed to fail, so room for it is reserved beforehand. The room is
 * then used by controls_send, or released. */
bool controls_make_room(struct stream *stream, size_t count);
void controls_send(struct stream *stream, struct wire_control control);
/* Whether any ack or control message is queued, or is still with the link. */
bool controls_are_unsent(const struct stream *stream);
/* Schedules the acks that have been waiting for a parcel to travel with. */
void controls_end_delays(struct lane *lane);

static inline bool controls_reserve(struct stream *stream, size_t count)
{
    struct outbox *outbox = &stream->outbox;
    if (unlikely(outbox->controls_promised + count > outbox->control_capacity) &&
        !controls_make_room(stream, count))
        return false;
    outbox->controls_promised += count;
    return true;
}

static inline void controls_release(struct stream *stream, size_t count)
{
    stream->outbox.controls_promised -= count;
}

/* Writes the header of a packet with `size` bytes of records, and the control messages behind
 * them. outbox_count_posted must follow if it leaves. */
static IN_LINE void outbox_stamp(const struct stream *stream, unsigned char *packet, size_t size,
                                 uint32_t record_count, size_t controls)
{
    const struct outbox *outbox = &stream->outbox;
    uint64_t due = (uint64_t)outbox->credit_due << 32 | (uint64_t)outbox->acks_due << 48;
    if (unlikely(controls < outbox->control_count))
        due = 0;
    wire_put(packet, stream->number | controls << 9 | record_count << 16 | due);
    if (unlikely(controls > 0))
        memcpy(packet + sizeof(struct wire_header) + size, outbox->controls + outbox->first_control,
               controls * sizeof(struct wire_control));
}

/* `how` is the first of the counters for packets that leave as this one has. */
static IN_LINE void outbox_count_posted(struct stream *stream, enum counter how, uint32_t charge,
                                        size_t size, size_t controls)
{
    struct outbox *outbox = &stream->outbox;
    stream->lane->counters.of[how]++;
    stream->lane->counters.of[how - PACKETS_INJECTED + BYTES_INJECTED] += size;
    stream->credit.left -= charge;
    stream->bytes_sent += size;
    outbox->last_sent = stream->connection->sent;
    lane_count_progress(stream->lane);
    stream_watch(stream);
    if (controls > 0 || outbox->acks_due | outbox->credit_due || unlikely(outbox->is_to_self))
        outbox_after_post(stream, controls);
}

static inline size_t outbox_packet_size(size_t record_bytes, size_t controls)
{
    return sizeof(struct wire_header) + record_bytes + controls * sizeof(struct wire_control);
}

/* A packet is injected by writing its records at *records between these two, which return the
 * link's status. */
static IN_LINE int outbox_begin_injection(struct stream *stream, size_t size, uint32_t record_count,
                                          size_t controls, unsigned char **records)
{
    unsigned char *packet;
    int status = stream->link->methods->reserve(stream->link, stream->connection->address,
                                                outbox_packet_size(size, controls), &packet);
    if (unlikely(status < 0))
        return status;
    outbox_stamp(stream, packet, size, record_count, controls);
    *records = packet + sizeof(struct wire_header);
    return 0;
}

static IN_LINE int outbox_end_injection(struct stream *stream, size_t size, uint32_t record_count,
                                        size_t controls)
{
    size_t packet_size = outbox_packet_size(size, controls);
    int status =
        stream->link->methods->commit(stream->link, stream->connection->address, packet_size);
    if (likely(status == 0))
        outbox_count_posted(stream, PACKETS_INJECTED, wire_charge(size, record_count), packet_size,
                            controls);
    return status;
}

/* credit.c */
enum {
    /* Memory per byte of window: one for the provider, and two since blocks are powers of two. */
    CREDIT_MEMORY_FACTOR = 3,
    /* A packet may use a quarter of the window, and no more than a quarter is ever held back. */
    CREDIT_PARTS = 4,
};
/* The first window that we allow a peer. */
unsigned credit_first_window(const struct context *context, const struct peer *peer,
                             enum stream_kind kind);
void credit_init(struct stream *stream);
void credit_give_up_growth(struct stream *stream);
bool credit_take_control(struct stream *stream, const struct wire_control *control);
/* Asks the lane's idle peers for their credit. */
void credit_reclaim(struct lane *lane);
/* Gives the peer what has been freed, and widens a busy window. */
void credit_review(struct stream *stream);
/* Memory for a waiting or kept parcel counts against its sender's window. */
void credit_hold(struct stream *stream, size_t bytes);
void credit_let_go(struct stream *stream, size_t bytes);

/* backlog.c. False means "try again", and a PARCEL_EVENT_ROOM will follow. */
bool backlog_admit(struct stream *stream, size_t size, struct reservation *reservation);
/* Whether that much would be admitted as an ordinary reservation. */
bool backlog_can_spare(const struct stream *stream, size_t size);
/* For more memory that belongs to a parcel already admitted, with the reservation `first`. */
struct reservation backlog_extend(struct stream *stream, const struct reservation *first,
                                  size_t size);
void backlog_release(struct stream *stream, const struct reservation *reservation);
/* Whether the stream's next call must wait until its caller has taken some replies. */
bool backlog_holds_up_calls(const struct stream *stream);
void backlog_await_room(struct stream *stream, size_t size);
void backlog_offer_room(struct lane *lane);
void backlog_abandon(struct stream *stream);

/* The program's untaken replies must not hold up the library's layers. */
static inline enum account backlog_account_for_replies_to(const struct stream *stream)
{
    return stream->kind == STREAM_PARCELS ? ACCOUNT_REPLIES : ACCOUNT_LAYERS_REPLIES;
}

/* A send that lends its buffers, or leaves bytes to be read. It waits for up to three things. The
 * outcome is known once the first is over, and the buffers are free once all are. */
enum {
    AWAITS_ACK = 1 << 0,   /* the receiver has the parcel, and has read what it wants */
    AWAITS_TAIL = 1 << 1,  /* the link has finished with a piece that it takes from where it lies */
    AWAITS_FENCE = 1 << 2, /* after a guest's ack, any read that it has begun is over */
};

struct send {
    struct op op;
    uint64_t ordinal;
    struct reservation reservation;
    uint32_t awaits, mr_count, given_count;
    struct hash_node by_ordinal;
    struct withdrawal *withdrawal; /* once parcel_withdraw has indexed it */
    unsigned char *staging;        /* a spilled list, then copies of pieces that were not lent */
    void **given;                  /* pool blocks to free at the end */
    struct tail tail;
    struct send *next_at_fence;
    struct mr *mrs[];
};

static inline struct send *send_at(struct list *node)
{
    return container_of(node, struct send, op.in_stream);
}

static inline bool lends_buffers(const parcel_message *message)
{
    return completion_is_wanted(&message->completion) || message->flags & PARCEL_GIVE;
}

/* lend.c. lend_accept or lend_refuse must follow the success of either. The first is for an eager
 * parcel. The second exposes what stays behind, and may leave the lock. */
int lend_begin(struct stream *stream, const parcel_message *message, parcel_action action,
               struct send **send);
int lend_expose(struct stream *stream, const struct wire_draft *draft, struct wire_leftovers *left,
                struct send **send, parcel_error *error);
/* Comes before a record with a tail is committed, and after any other. */
void lend_accept(struct send *send, const parcel_message *message, bool is_rendezvous,
                 uint64_t ordinal);
void lend_refuse(struct send *send);
/* Makes the message's last piece the send's tail, and says so, if that is worth it. */
bool lend_gather(struct send *send, const parcel_message *message);
/* Every wait ends here. */
void lend_stop_awaiting(struct send *send, unsigned what, int status);
/* These two are false if the peer has answered what was never sent. */
bool lend_take_acks(struct stream *stream, unsigned count);
bool lend_take_control(struct stream *stream, const struct wire_control *control);
/* Ends the wait of a chain of sends, which may be empty. */
void lend_pass_fence(struct send *fenced);
void lend_abandon(struct stream *stream);

/* withdraw.c */
void withdraw_forget(struct send *send);
/* Asks again, and evicts the peers whose time is up. */
void withdraw_tick(struct lane *lane, uint64_t now);
