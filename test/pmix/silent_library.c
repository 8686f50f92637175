/* Stands in for a PMIx library whose server never answers. */
#include <unistd.h>

#define NEVER_RETURNS(name)                                                                        \
    int name(void);                                                                                \
    int name(void)                                                                                 \
    {                                                                                              \
        for (;;)                                                                                   \
            pause();                                                                               \
    }

NEVER_RETURNS(PMIx_Init)
NEVER_RETURNS(PMIx_Put)
NEVER_RETURNS(PMIx_Commit)
NEVER_RETURNS(PMIx_Fence)
NEVER_RETURNS(PMIx_Get)
NEVER_RETURNS(PMIx_Finalize)
NEVER_RETURNS(PMIx_Error_string)
