#include "textflag.h"

TEXT ·getControl(SB), NOSPLIT, $0-4
	STMXCSR ret+0(FP)
	RET

TEXT ·setControl(SB), NOSPLIT, $0-4
	LDMXCSR bits+0(FP)
	RET

TEXT ·fence(SB), NOSPLIT, $0-0
	SFENCE
	RET

TEXT ·cpuid(SB), NOSPLIT, $0-16
	MOVL leaf+0(FP), AX
	XORL CX, CX
	CPUID
	MOVL AX, eax+8(FP)
	MOVL BX, ebx+12(FP)
	RET
