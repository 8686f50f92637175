/* The scenarios about copies on the local link. */
#include "run.h"

SCENARIO_TEST(mid_copy, buffer_taken_back_in_mid_copy_is_never_accepted, 2)

SCENARIO_TEST(local, stores_of_a_stopped_peer_miss_a_revoked_window, 2)
SCENARIO_TEST(local, stores_of_a_busy_remote_miss_a_revoked_window, 2)
SCENARIO_TEST(local, window_stays_in_place_once_its_busy_remote_is_closed, 2)
SCENARIO_TEST(local, revocation_names_the_peer_that_holds_it_up, 2)
SCENARIO_TEST(mid_copy, relay_is_taken_back_from_a_sender_that_stops, 2)
