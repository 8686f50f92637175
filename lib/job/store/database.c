/* Sessions: who gets in, and which handler a request goes to. */
#include "job/store/database.h"

#include "base/error.h"

#define USUAL_CAPACITY GIB
#define MOST_UNREAD (256 * KIB)        /* before a client is no longer listened to */
#define MOST_UNREAD_IN_ALL (256 * MIB) /* before such clients are dropped */

void database_init(struct database *database, size_t capacity)
{
    *database = (struct database){.capacity = capacity ? capacity : USUAL_CAPACITY};
    list_init(&database->watches);
    list_init(&database->due);
}

void session_begin(struct session *session, struct database *database)
{
    *session = (struct session){.database = database};
    list_init(&session->waits);
    list_init(&session->claims);
    list_init(&session->watches);
    list_init(&session->in_due);
}

static void count_unread(struct session *session)
{
    session->database->unread += session->output.size - session->unread;
    session->unread = session->output.size;
}

void session_end(struct session *session)
{
    session->is_finished = true;
    waits_forget_session(session);
    keys_forget_session(session);
    list_remove(&session->in_due);
    bytes_clear(&session->input);
    bytes_clear(&session->output);
    count_unread(session);
}

void session_disconnect(struct session *session, const parcel_error *why)
{
    struct store_frame frame = store_error_frame(STORE_DISCONNECT, 0, why);
    store_write_frame(&session->output, &frame);
    session->is_finished = true;
    list_append_once(&session->database->due, &session->in_due);
}

void session_send(struct session *session, struct store_frame frame)
{
    if (session->is_finished)
        return;
    bool is_change = frame.header.op == STORE_ENTRY && frame.header.tag == 0;
    bool is_crowded = is_change && session->database->unread > MOST_UNREAD_IN_ALL;
    if (session->output.size > (is_crowded ? MOST_UNREAD + PARCEL_STORE_MAX_VALUE : STORE_MAX_LAG))
        session_disconnect(session, &(parcel_error){.text = "this client fell too far behind"});
    else if (!store_write_frame(&session->output, &frame))
        session_disconnect(session, &(parcel_error){.text = "it is out of memory"});
    count_unread(session);
    list_append_once(&session->database->due, &session->in_due);
}

static void greet(struct session *session, const struct store_frame *hello)
{
    parcel_error refusal;
    if (hello->header.op != STORE_HELLO || hello->header.number != STORE_MAGIC) {
        session_disconnect(session, &(parcel_error){.text = "this is a libparcel store"});
    } else if (hello->header.tag != STORE_VERSION) {
        fail(&refusal, 0, "it speaks protocol version %d, and not version %u", STORE_VERSION,
             hello->header.tag);
        session_disconnect(session, &refusal);
    } else if (!session->is_authenticated) {
        session_disconnect(session,
                           &(parcel_error){.text = "it has another access key (PARCEL_KEY)"});
    } else {
        session->is_trusted = true;
        session->is_of_server = hello->header.flags & STORE_OF_SERVER;
        session_send(session,
                     (struct store_frame){.header = {.op = STORE_ANSWER, .number = STORE_MAGIC}});
    }
}

static void dispatch(struct session *session, const struct store_frame *frame)
{
    static request_handler *const handlers[STORE_OPS] = {
        [STORE_SET] = keys_set,          [STORE_GET] = keys_get,
        [STORE_ADD] = keys_add,          [STORE_COMPARE_SET] = keys_compare_set,
        [STORE_DELETE] = keys_delete,    [STORE_LIST] = keys_list,
        [STORE_WAIT] = waits_for_keys,   [STORE_BARRIER] = waits_at_barrier,
        [STORE_GIVE_UP] = waits_give_up,
    };
    struct request request = {session, *frame,
                              .answer.header = {STORE_ANSWER, .tag = frame->header.tag}};
    if (!handlers[frame->header.op]) {
        session_disconnect(
            session, &(parcel_error){.text = "this client sent something that is not a request"});
        return;
    }
    int status = handlers[frame->header.op](&request);
    if (status != ANSWERED_ELSEWHERE)
        session_send(session, status == 0 ? request.answer
                                          : store_error_frame(STORE_ANSWER, frame->header.tag,
                                                              &request.error));
}

bool session_wants_input(const struct session *session)
{
    return !session->is_finished && session->output.size < MOST_UNREAD;
}

void session_serve(struct session *session)
{
    count_unread(session);
    while (session_wants_input(session)) {
        struct store_frame request;
        enum store_parsing parsing = store_parse_frame(
            &session->input, session->is_trusted ? STORE_MAX_PAYLOAD : MAX_ACCESS_KEY, &request);
        if (parsing == STORE_MALFORMED)
            session_disconnect(session,
                               &(parcel_error){.text = "this client sent a malformed frame"});
        if (parsing != STORE_WHOLE)
            return;
        if (session->is_trusted)
            dispatch(session, &request);
        else
            greet(session, &request);
        bytes_consume(&session->input, store_frame_size(&request.header));
    }
}
