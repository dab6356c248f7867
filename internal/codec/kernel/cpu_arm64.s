#include "textflag.h"

TEXT ·getControl(SB), NOSPLIT, $0-4
	MRS  FPCR, R0
	MOVW R0, ret+0(FP)
	RET

TEXT ·setControl(SB), NOSPLIT, $0-4
	MOVWU bits+0(FP), R0
	MSR   R0, FPCR
	RET
