package all2all

import "github.com/mxcomm/mxcomm/internal/engine/exchange"

// Option changes one collective. All ranks pass the same codecs and WithMean.
type Option func(*exchange.Settings)

// WithCodec names the codec: any name of compress.Parse or, in a group from
// mxcomm.Join, "auto". For a pooled exchange it is the forward codec. The
// default is "mx4:8" for all-to-all and "mx4:16" for reductions and AllGather.
//
// AllGather also takes the lossless "delta", which [Group.Broadcast] describes.
func WithCodec(name string) Option { return func(s *exchange.Settings) { s.Codec = name } }

// WithBackwardCodec names a pooled exchange's backward codec. The default is
// "mx4:16".
func WithBackwardCodec(name string) Option {
	return func(s *exchange.Settings) { s.BackwardCodec = name }
}

// WithMean multiplies the result by 1/Size, which turns a sum into a mean. In a
// pooled exchange it applies to Backward alone, as TorchRec's gradient division.
func WithMean() Option { return func(s *exchange.Settings) { s.Mean = true } }

// WithFeedback adds to the source what rounding left out of it in the last call
// with this key, and keeps the new remainder in f. Use one key for each
// parameter or fixed bucket of parameters. A pooled exchange refuses it.
func WithFeedback(f *Feedback, key string) Option {
	return func(s *exchange.Settings) { s.Feedback, s.Key = f.core(), key }
}
