package volume

import "testing"

func TestTarget(t *testing.T) {
	fast := params{"iops": "6000", "throughput": "1000"}
	ratio := params{tagIOPSPerGiB: "50", tagKeepIOPSRatio: "true"}
	for name, c := range map[string]struct {
		from, want                   Settings
		asked, class, inEffect, tags params
	}{
		"capped figures catch up":     {from: Settings{gp3, 1, 3000, 750}, class: fast, want: Settings{gp3, 20, 6000, 1000}},
		"as far as the size allows":   {from: Settings{gp3, 1, 3000, 750}, class: fast, want: Settings{gp3, 7, 3500, 875}},
		"and further the next time":   {from: Settings{gp3, 7, 3500, 875}, class: fast, want: Settings{gp3, 20, 6000, 1000}},
		"io1 catches up":              {from: Settings{io1, 4, 200, 0}, class: params{"type": "io1", "iops": "900"}, want: Settings{io1, 20, 900, 0}},
		"to the attributes class":     {from: Settings{gp3, 1, 3000, 125}, class: params{"iops": "9000"}, inEffect: params{"iops": "4000"}, want: Settings{gp3, 20, 4000, 125}},
		"a new class wins":            {from: Settings{gp3, 1, 3000, 125}, class: fast, asked: params{"iops": "3000"}, want: Settings{gp3, 20, 3000, 125}},
		"a chosen figure stays":       {from: Settings{gp3, 10, 4000, 125}, class: fast, want: Settings{gp3, 20, 4000, 125}},
		"a chosen throughput stays":   {from: Settings{gp3, 1, 3000, 200}, class: fast, want: Settings{gp3, 20, 6000, 200}},
		"a chosen type stays":         {from: Settings{io2, 4, 4000, 0}, class: fast, want: Settings{io2, 20, 4000, 0}},
		"nothing without growth":      {from: Settings{gp3, 1, 3000, 125}, class: fast, want: Settings{gp3, 1, 3000, 125}},
		"gp3 to gp3a keeps its speed": {from: Settings{gp3, 100, 9000, 700}, asked: params{"type": "gp3a"}, want: Settings{gp3a, 100, 9000, 700}},
		"gp2 to gp3a":                 {from: Settings{gp2, 10, 100, 0}, asked: params{"type": "gp3a"}, want: Settings{gp3a, 10, 3000, 125}},
		"gp3a to gp3":                 {from: Settings{gp3a, 10, 1000, 250}, asked: params{"type": "gp3"}, want: Settings{gp3, 10, 3000, 250}},
		"io2a to gp3":                 {from: Settings{io2a, 100, 4000, 0}, asked: params{"type": "gp3"}, want: Settings{gp3, 100, 4000, 1000}},
		"io2 is raised to its least":  {from: Settings{io2, 10, 500, 0}, asked: params{"iops": "50"}, want: Settings{io2, 10, 100, 0}},
		"a newer type grows":          {from: Settings{"gp9", 10, 7, 9}, want: Settings{"gp9", 99999, 7, 9}},
		"a newer type keeps a ratio":  {from: Settings{"io9", 10, 500, 0}, tags: ratio, want: Settings{"io9", 20, 1000, 0}},
		"a newer type is modified":    {from: Settings{"gp9", 10, 7, 9}, asked: params{"type": "gp9", "iopspergb": "3"}, want: Settings{"gp9", 10, 30, 9}},
		"to a newer type":             {from: Settings{gp3, 10, 3000, 125}, asked: params{"type": "st9"}, want: Settings{"st9", 10, 0, 0}},
		"from a newer type":           {from: Settings{"gp9", 100, 5000, 400}, asked: params{"type": "gp3"}, want: Settings{gp3, 100, 5000, 400}},
	} {
		mutation, err := ParseMutation(c.asked)
		if err != nil {
			t.Fatal(err)
		}
		change, compatible := mutation.Change().And(CatchUp(c.class, c.inEffect))
		change.SizeGiB = c.want.SizeGiB
		if got, err := change.Target(t.Context(), Volume{Settings: c.from, Tags: c.tags}); !compatible || err != nil || got != c.want {
			t.Errorf("%s: got %+v, %v; want %+v", name, got, err, c.want)
		}
	}
}
