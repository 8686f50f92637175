/* A pass: one turn of everything that a lane has to do. */
#pragma once

#include "lane/lane.h"

/* Polls the links, runs callbacks, and sends what is due. It leaves the lane's lock while user code
 * runs. Returns whether anything got done. */
bool pass_run(struct lane *lane);
/* The sending part alone, which runs no callback. */
void pass_push(struct lane *lane);
/* The same for a lane that needs the pusher. It takes in credit and connections too. */
void pass_push_alone(struct lane *lane);
/* Ends all the lane's work, once no peer lives. It takes the lock itself. */
void pass_run_last(struct lane *lane);
