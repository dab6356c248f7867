#include "go_asm.h"
#include "textflag.h"

// Each routine takes one whole block, and avx2_amd64.go says what it does. DI is the
// kernel's scratch memory, and CX counts values.

// AHEAD is how far on memory is prefetched, in bytes. A prefetch cannot fault.
#define AHEAD 4096

// Packing and unpacking work within each half of a register. This VPERMQ order makes up for that.
#define IN_ORDER $0xD8

// These are tables for VPSHUFB. The first three give 2^i, 2^i - 1 and 2^(7-i).
DATA powers<>+0(SB)/8, $0x8040201008040201
GLOBL powers<>(SB), RODATA|NOPTR, $8
DATA masks<>+0(SB)/8, $0x7F3F1F0F07030100
GLOBL masks<>(SB), RODATA|NOPTR, $8
DATA inverses<>+0(SB)/8, $0x0102040810204080
GLOBL inverses<>(SB), RODATA|NOPTR, $8

// A byte's length in bits is the greater of these two, by its low and its high
// nibble. It comes out as 0 for codes up to 2, which the scale leaves out.
DATA lowLengths<>+0(SB)/8, $0x0303030302000000
DATA lowLengths<>+8(SB)/8, $0x0404040404040404
GLOBL lowLengths<>(SB), RODATA|NOPTR, $16
DATA highLengths<>+0(SB)/8, $0x0707070706060500
DATA highLengths<>+8(SB)/8, $0x0808080808080808
GLOBL highLengths<>(SB), RODATA|NOPTR, $16

// This gathers the low halves of four float32 values, and then their high halves.
DATA halves<>+0(SB)/8, $0x0D0C090805040100
DATA halves<>+8(SB)/8, $0x0F0E0B0A07060302
GLOBL halves<>(SB), RODATA|NOPTR, $16

// SPREAD fills y, whose low half is x, with a 32-bit pattern.
#define SPREAD(pattern, x, y) \
	MOVL         pattern, AX; \
	VMOVD        AX, x;       \
	VPBROADCASTD x, y

// TOTAL adds up the four 64-bit lanes of y, whose low half is x.
#define TOTAL(x, y, result) \
	VEXTRACTI128 $1, y, X0;    \
	VPADDQ       X0, x, x;     \
	VPSHUFD      $0xEE, x, X0; \
	VPADDQ       X0, x, x;     \
	VMOVQ        x, result

// WEIGH loads 16 values from SI into y, and adds their words times the keys at R8 to Y14 and Y15.
#define WEIGH(offset, y) \
	VMOVDQU   offset(SI)(CX*2), y;     \
	VMOVSHDUP offset(SI)(CX*2), Y2;    \
	VMOVSHDUP offset(R8)(CX*2), Y3;    \
	VPMULUDQ  offset(R8)(CX*2), y, Y4; \
	VPMULUDQ  Y2, Y3, Y3;              \
	VPADDQ    Y4, Y14, Y14;            \
	VPADDQ    Y3, Y15, Y15

// EXPONENT_FACTOR sets Y15 for the shift in CX. A high product takes one step, and a shift by a register two.
#define EXPONENT_FACTOR \
	MOVL         $0x8000, AX; \
	SHRL         CX, AX;      \
	VMOVD        AX, X15;     \
	VPBROADCASTW X15, Y15

// EXPONENTS turns the 32 values in a and b into bytes in a, in packed order. Doubling drops the sign.
#define EXPONENTS(a, b) \
	VPADDW    a, a, a;   \
	VPADDW    b, b, b;   \
	VPMULHUW  Y15, a, a; \
	VPMULHUW  Y15, b, b; \
	VPACKUSWB b, a, a

// func copyAndSum(to, values *block) uint64
TEXT ·copyAndSum(SB), NOSPLIT, $0-24
	MOVQ  to+0(FP), DX
	MOVQ  values+8(FP), SI
	LEAQ  ·keys(SB), R8
	VPXOR Y14, Y14, Y14
	VPXOR Y15, Y15, Y15
	XORL  CX, CX
	PCALIGN $32

loop:
	PREFETCHT0 const_blockBytes(SI)(CX*2)
	PREFETCHT0 const_blockBytes(DX)(CX*2)
	WEIGH(0, Y0)
	WEIGH(32, Y1)
	VMOVDQU Y0, (DX)(CX*2)
	VMOVDQU Y1, 32(DX)(CX*2)
	ADDQ $32, CX
	CMPQ CX, $const_blockValues
	JB   loop

	VPADDQ Y14, Y15, Y15
	TOTAL(X15, Y15, AX)
	MOVQ   AX, ret+16(FP)
	VZEROUPPER
	RET

// func markChanges(k *avx2, values, base *block) (changes int, checksum uint64)
TEXT ·markChanges(SB), NOSPLIT, $0-40
	MOVQ  k+0(FP), DI
	MOVQ  values+8(FP), SI
	MOVQ  base+16(FP), DX
	LEAQ  avx2_marks(DI), R9
	LEAQ  ·keys(SB), R8
	VPXOR Y14, Y14, Y14
	VPXOR Y15, Y15, Y15
	XORL  BX, BX
	XORL  CX, CX
	PCALIGN $32

loop:
	PREFETCHT0 const_blockBytes(SI)(CX*2)
	PREFETCHT0 const_blockBytes(DX)(CX*2)
	WEIGH(0, Y0)
	WEIGH(32, Y1)
	VPCMPEQW  (DX)(CX*2), Y0, Y0
	VPCMPEQW  32(DX)(CX*2), Y1, Y1
	VPACKSSWB Y1, Y0, Y0
	VPERMQ    IN_ORDER, Y0, Y0
	VPMOVMSKB Y0, AX
	NOTL      AX
	MOVL      AX, (R9)
	POPCNTL   AX, AX
	ADDQ      AX, BX
	ADDQ      $4, R9
	ADDQ      $32, CX
	CMPQ      CX, $const_blockValues
	JB        loop

	MOVQ   BX, changes+24(FP)
	VPADDQ Y14, Y15, Y15
	TOTAL(X15, Y15, AX)
	MOVQ   AX, checksum+32(FP)
	VZEROUPPER
	RET

// ZIGZAG loads 16 of the base into base, and makes and stores their codes.
#define ZIGZAG(offset, base, code) \
	VMOVDQU offset(DX)(CX*2), base; \
	VMOVDQU offset(SI)(CX*2), code; \
	VPSUBW  base, code, code;       \
	VPSRAW  $15, code, Y4;          \
	VPADDW  code, code, code;       \
	VPXOR   Y4, code, code;         \
	VMOVDQU code, (avx2_codes+offset)(DI)(CX*2)

// func makeCodes(k *avx2, values, base *block, shift uint) (steps, sum int)
TEXT ·makeCodes(SB), NOSPLIT, $0-48
	MOVQ k+0(FP), DI
	MOVQ values+8(FP), SI
	MOVQ base+16(FP), DX
	MOVQ shift+24(FP), CX
	EXPONENT_FACTOR
	SPREAD($0x00FF00FF, X14, Y14)
	SPREAD($0x0F0F0F0F, X13, Y13)
	VBROADCASTI128 lowLengths<>(SB), Y12
	VBROADCASTI128 highLengths<>(SB), Y11
	VPXOR Y10, Y10, Y10
	VPXOR Y9, Y9, Y9 // This sums the exponents.
	VPXOR Y8, Y8, Y8 // Each byte counts the values left out, up to 32.
	VPXOR Y7, Y7, Y7 // This sums the lengths.
	XORL  CX, CX
	PCALIGN $32

loop:
	ZIGZAG(0, Y0, Y2)
	ZIGZAG(32, Y1, Y3)
	EXPONENTS(Y0, Y1)
	VPAND     Y14, Y2, Y4
	VPAND     Y14, Y3, Y5
	VPACKUSWB Y5, Y4, Y4
	VPERMQ    IN_ORDER, Y4, Y4
	VMOVDQU   Y4, avx2_low(DI)(CX*1)

	VPMINUW   Y14, Y2, Y2
	VPMINUW   Y14, Y3, Y3
	VPACKUSWB Y3, Y2, Y2
	VPSRLW    $4, Y2, Y3
	VPAND     Y13, Y3, Y3
	VPSHUFB   Y2, Y12, Y2
	VPSHUFB   Y3, Y11, Y3
	VPMAXUB   Y3, Y2, Y2

	// A value is left out if its length or its exponent is 0.
	VPMINUB  Y0, Y2, Y3
	VPCMPEQB Y10, Y3, Y3
	VPSUBB   Y3, Y8, Y8
	VPANDN   Y0, Y3, Y0
	VPANDN   Y2, Y3, Y2
	VPSADBW  Y10, Y0, Y0
	VPSADBW  Y10, Y2, Y2
	VPADDQ   Y0, Y9, Y9
	VPADDQ   Y2, Y7, Y7
	ADDQ     $32, CX
	CMPQ     CX, $const_blockValues
	JB       loop

	VPSADBW Y10, Y8, Y8
	TOTAL(X8, Y8, AX)
	SUBQ    AX, CX
	MOVQ    CX, steps+32(FP)
	VPADDQ  Y7, Y9, Y9
	TOTAL(X9, Y9, AX)
	MOVQ    AX, sum+40(FP)
	VZEROUPPER
	RET

// func makeWidths(k *avx2, base *block, scale int, shift uint) (lowBits int)
TEXT ·makeWidths(SB), NOSPLIT, $0-40
	MOVQ k+0(FP), DI
	MOVQ base+8(FP), DX
	MOVQ shift+24(FP), CX
	EXPONENT_FACTOR
	MOVQ         scale+16(FP), AX
	VMOVD        AX, X14
	VPBROADCASTB X14, Y14
	SPREAD($(const_mostWidth*0x01010101), X13, Y13)
	VPBROADCASTQ masks<>(SB), Y12
	VPXOR Y10, Y10, Y10
	VPXOR Y9, Y9, Y9 // Each byte sums 32 widths, which is at most 224.
	XORL  CX, CX
	PCALIGN $32

loop:
	VMOVDQU  (DX)(CX*2), Y0
	VMOVDQU  32(DX)(CX*2), Y1
	EXPONENTS(Y0, Y1)
	VPERMQ   IN_ORDER, Y0, Y0
	VPCMPEQB Y10, Y0, Y1
	VPSUBUSB Y0, Y14, Y0
	VPMINUB  Y13, Y0, Y0
	VPANDN   Y0, Y1, Y0
	VPADDB   Y0, Y9, Y9
	VPSHUFB  Y0, Y12, Y1
	VMOVDQU  Y0, avx2_widths(DI)(CX*1)
	VMOVDQU  Y1, avx2_lowMasks(DI)(CX*1)
	ADDQ     $32, CX
	CMPQ     CX, $const_blockValues
	JB       loop

	VPSADBW Y10, Y9, Y9
	TOTAL(X9, Y9, AX)
	MOVQ    AX, lowBits+32(FP)
	VZEROUPPER
	RET

// func makeUnary(k *avx2) (zeros, escapes int)
TEXT ·makeUnary(SB), NOSPLIT, $0-24
	MOVQ k+0(FP), DI
	LEAQ avx2_marks(DI), R9
	VPBROADCASTQ inverses<>(SB), Y15
	VPBROADCASTQ powers<>(SB), Y14
	SPREAD($(const_escape*0x01010101), X13, Y13)
	VPBROADCASTQ masks<>(SB), Y12
	VPXOR Y10, Y10, Y10
	VPXOR Y9, Y9, Y9 // Each byte sums 32 runs of zeros, which is at most 224.
	XORL  BX, BX
	XORL  CX, CX
	PCALIGN $32

loop:
	// A code shifted by its width is the high product of twice the code and
	// 2^(15-width). A code that saturates is an escape either way.
	VPERMQ     IN_ORDER, avx2_widths(DI)(CX*1), Y0
	VPSHUFB    Y0, Y15, Y0
	VPUNPCKHBW Y0, Y10, Y1
	VPUNPCKLBW Y0, Y10, Y0
	VMOVDQU    avx2_codes(DI)(CX*2), Y2
	VMOVDQU    (avx2_codes+32)(DI)(CX*2), Y3
	VPADDUSW   Y2, Y2, Y2
	VPADDUSW   Y3, Y3, Y3
	VPMULHUW   Y2, Y0, Y0
	VPMULHUW   Y3, Y1, Y1
	VPACKUSWB  Y1, Y0, Y0
	VPERMQ     IN_ORDER, Y0, Y0
	VPMINUB    Y13, Y0, Y0
	VPADDB     Y0, Y9, Y9

	// Only an escape has its one in the top bit.
	VPSHUFB   Y0, Y14, Y1
	VPSHUFB   Y0, Y12, Y2
	VPOR      Y1, Y2, Y2
	VMOVDQU   Y1, avx2_high(DI)(CX*1)
	VMOVDQU   Y2, avx2_unaryMasks(DI)(CX*1)
	VPMOVMSKB Y1, AX
	MOVL      AX, (R9)
	POPCNTL   AX, AX
	ADDQ      AX, BX
	ADDQ      $4, R9
	ADDQ      $32, CX
	CMPQ      CX, $const_blockValues
	JB        loop

	VPSADBW Y10, Y9, Y9
	TOTAL(X9, Y9, AX)
	MOVQ    AX, zeros+8(FP)
	MOVQ    BX, escapes+16(FP)
	VZEROUPPER
	RET

// APPEND writes the BX bits in AX, at most 56, to DI. R8 holds the R9 bits of the unfinished byte there.
#define APPEND \
	SHLXQ R9, AX, AX; \
	ORQ   AX, R8;     \
	MOVQ  R8, (DI);   \
	ADDL  R9, BX;     \
	MOVL  BX, R9;     \
	ANDL  $7, R9;     \
	ANDL  $56, BX;    \
	SHRXQ BX, R8, R8; \
	SHRL  $3, BX;     \
	ADDQ  BX, DI

// func packBits(k *avx2, at int, fields, masks *byte, near *block)
TEXT ·packBits(SB), NOSPLIT, $0-40
	MOVQ    k+0(FP), DI
	MOVQ    at+8(FP), R9
	MOVQ    fields+16(FP), SI
	MOVQ    masks+24(FP), DX
	MOVQ    near+32(FP), R12
	MOVQ    R9, AX
	SHRQ    $3, AX
	LEAQ    avx2_body(DI)(AX*1), DI
	ANDL    $7, R9
	MOVBLZX (DI), R8
	BZHIL   R9, R8, R8
	XORL    CX, CX
	PCALIGN $32

loop:
	// Sixteen fields nearly always fit one store.
	PREFETCHT1 AHEAD(R12)(CX*2)
	MOVQ    (DX)(CX*1), BX
	MOVQ    8(DX)(CX*1), R11
	MOVQ    (SI)(CX*1), AX
	MOVQ    8(SI)(CX*1), R10
	PEXTQ   BX, AX, AX
	PEXTQ   R11, R10, R10
	POPCNTQ BX, BX
	POPCNTQ R11, R11
	SHLXQ   BX, R10, R10
	ORQ     R10, AX
	ADDL    R11, BX
	CMPL    BX, $56
	JA      byFours
	APPEND
	ADDQ    $16, CX

next:
	CMPQ CX, $const_blockValues
	JB   loop
	MOVQ R8, (DI)
	RET

byFours:
	MOVL    (DX)(CX*1), BX
	MOVL    (SI)(CX*1), AX
	PEXTL   BX, AX, AX
	POPCNTL BX, BX
	APPEND
	ADDQ    $4, CX
	TESTB   $15, CX
	JNZ     byFours
	JMP     next

// RUNS turns one byte at SI into runs of zeros at DI. The first run gains the BX zeros
// that ended the byte before. After a byte of only zeros it is too long, as it should be.
#define RUNS(offset) \
	MOVBLZX offset(SI), AX; \
	ADDQ    unaryTable_runs(R8)(AX*8), BX; \
	MOVQ    BX, (DI);       \
	MOVBLZX unaryTable_rest(R8)(AX*1), BX; \
	POPCNTL AX, AX;         \
	ADDQ    AX, DI

// func readUnary(k *avx2, at, size, found, zeros int) int
TEXT ·readUnary(SB), NOSPLIT, $0-48
	MOVQ k+0(FP), DI
	LEAQ avx2_body(DI), SI
	MOVQ SI, DX
	ADDQ at+8(FP), SI
	ADDQ size+16(FP), DX
	LEAQ avx2_high(DI), R10
	LEAQ const_blockValues(R10), R11
	MOVQ found+24(FP), DI
	ADDQ R10, DI
	MOVQ zeros+32(FP), BX
	LEAQ ·unary(SB), R8
	PCALIGN $32

loop:
	RUNS(0)
	RUNS(1)
	RUNS(2)
	RUNS(3)
	ADDQ $4, SI
	CMPQ SI, DX
	JAE  done
	CMPQ DI, R11
	JB   loop

done:
	SUBQ R10, DI
	MOVQ DI, ret+40(FP)
	RET

// DEPOSIT spreads the low bits of eight codes, from bit DX of the body on, over eight bytes.
#define DEPOSIT(offset) \
	MOVQ    (avx2_lowMasks+offset)(DI)(CX*1), BX; \
	MOVL    DX, AX;                               \
	SHRL    $3, AX;                               \
	MOVL    DX, R8;                               \
	ANDL    $7, R8;                               \
	SHRXQ   R8, avx2_body(DI)(AX*1), AX;          \
	PDEPQ   BX, AX, AX;                           \
	MOVQ    AX, (avx2_low+offset)(DI)(CX*1);      \
	POPCNTQ BX, BX;                               \
	ADDL    BX, DX

// func unpackLow(k *avx2, near *block)
TEXT ·unpackLow(SB), NOSPLIT, $0-16
	MOVQ k+0(FP), DI
	MOVQ near+8(FP), R12
	XORL DX, DX
	XORL CX, CX
	PCALIGN $32

loop:
	PREFETCHT1 AHEAD(R12)(CX*2)
	DEPOSIT(0)
	DEPOSIT(8)
	DEPOSIT(16)
	DEPOSIT(24)
	ADDQ $32, CX
	CMPQ CX, $const_blockValues
	JB   loop
	RET

// func joinCodes(k *avx2) bool
TEXT ·joinCodes(SB), NOSPLIT, $0-9
	MOVQ k+0(FP), DI
	LEAQ avx2_marks(DI), R9
	SPREAD($0x01010101, X15, Y15)
	SPREAD($(const_escape*0x01010101), X13, Y13)
	VPXOR Y9, Y9, Y9 // This keeps the longest runs.
	XORL  CX, CX
	PCALIGN $32

loop:
	VMOVDQU   avx2_high(DI)(CX*1), Y0
	VPMAXUB   Y0, Y9, Y9
	VPCMPEQB  Y13, Y0, Y1
	VPMOVMSKB Y1, AX
	MOVL      AX, (R9)

	// A code is the sum of two products of bytes: high times 2^width, and low times 1.
	VPERMQ     IN_ORDER, Y0, Y0
	VPERMQ     IN_ORDER, avx2_low(DI)(CX*1), Y1
	VPERMQ     IN_ORDER, avx2_lowMasks(DI)(CX*1), Y2
	VPADDB     Y15, Y2, Y2
	VPUNPCKLBW Y1, Y0, Y3
	VPUNPCKHBW Y1, Y0, Y4
	VPUNPCKLBW Y15, Y2, Y5
	VPUNPCKHBW Y15, Y2, Y6
	VPMADDUBSW Y3, Y5, Y3
	VPMADDUBSW Y4, Y6, Y4
	VMOVDQU    Y3, avx2_codes(DI)(CX*2)
	VMOVDQU    Y4, (avx2_codes+32)(DI)(CX*2)
	ADDQ       $4, R9
	ADDQ       $32, CX
	CMPQ       CX, $const_blockValues
	JB         loop

	VPSUBUSB Y13, Y9, Y9
	VPTEST   Y9, Y9
	SETEQ    ret+8(FP)
	VZEROUPPER
	RET

#define UNZIGZAG(offset) \
	VMOVDQU (avx2_codes+offset)(DI)(CX*2), Y0; \
	VPSLLW  $15, Y0, Y1;                       \
	VPSRAW  $15, Y1, Y1;                       \
	VPSRLW  $1, Y0, Y0;                        \
	VPXOR   Y1, Y0, Y0;                        \
	VPADDW  offset(SI)(CX*2), Y0, Y0;          \
	VMOVDQU Y0, offset(SI)(CX*2)

// func addCodes(k *avx2, values *block)
TEXT ·addCodes(SB), NOSPLIT, $0-16
	MOVQ k+0(FP), DI
	MOVQ values+8(FP), SI
	XORL CX, CX
	PCALIGN $32

loop:
	UNZIGZAG(0)
	UNZIGZAG(32)
	ADDQ $32, CX
	CMPQ CX, $const_blockValues
	JB   loop
	VZEROUPPER
	RET

// func splitPlanes(high, low *block, values *wideBlock)
TEXT ·splitPlanes(SB), NOSPLIT, $0-24
	MOVQ high+0(FP), DX
	MOVQ low+8(FP), BX
	MOVQ values+16(FP), SI
	VBROADCASTI128 halves<>(SB), Y15
	XORL CX, CX
	PCALIGN $32

loop:
	PREFETCHT1  AHEAD(SI)(CX*4)
	VMOVDQU     (SI)(CX*4), X0
	VMOVDQU     16(SI)(CX*4), X1
	VINSERTI128 $1, 32(SI)(CX*4), Y0, Y0
	VINSERTI128 $1, 48(SI)(CX*4), Y1, Y1
	VPSHUFB     Y15, Y0, Y0
	VPSHUFB     Y15, Y1, Y1
	VPUNPCKLQDQ Y1, Y0, Y2
	VPUNPCKHQDQ Y1, Y0, Y3
	VMOVDQU     Y2, (BX)(CX*2)
	VMOVDQU     Y3, (DX)(CX*2)
	ADDQ        $16, CX
	CMPQ        CX, $const_blockValues
	JB          loop
	VZEROUPPER
	RET

// func joinPlanes(values *wideBlock, high, low *block)
TEXT ·joinPlanes(SB), NOSPLIT, $0-24
	MOVQ values+0(FP), SI
	MOVQ high+8(FP), DX
	MOVQ low+16(FP), BX
	XORL CX, CX
	PCALIGN $32

loop:
	PREFETCHT1 AHEAD(SI)(CX*4)
	VPERMQ     IN_ORDER, (BX)(CX*2), Y0
	VPERMQ     IN_ORDER, (DX)(CX*2), Y1
	VPUNPCKLWD Y1, Y0, Y2
	VPUNPCKHWD Y1, Y0, Y3
	VMOVDQU    Y2, (SI)(CX*4)
	VMOVDQU    Y3, 32(SI)(CX*4)
	ADDQ       $16, CX
	CMPQ       CX, $const_blockValues
	JB         loop
	VZEROUPPER
	RET
