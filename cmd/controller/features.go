package main

import (
	"github.com/cleat/cleat/internal/controller/attacher"
	"github.com/cleat/cleat/internal/controller/autogrow"
	"github.com/cleat/cleat/internal/controller/deletionhold"
	"github.com/cleat/cleat/internal/controller/failover"
	"github.com/cleat/cleat/internal/controller/feature"
	"github.com/cleat/cleat/internal/controller/health"
	"github.com/cleat/cleat/internal/controller/labeltags"
	"github.com/cleat/cleat/internal/controller/resize"
	"github.com/cleat/cleat/internal/controller/snapshot"
	"github.com/cleat/cleat/pkg/cloud"
)

// newFeatures lists what the controller does in Kubernetes, beside serving CSI.
func newFeatures() []feature.Feature[*cloud.Cloud] {
	return []feature.Feature[*cloud.Cloud]{
		&attacher.Feature[*cloud.Cloud]{},
		&resize.Feature[*cloud.Cloud]{},
		&snapshot.Feature[*cloud.Cloud]{},
		&failover.Feature[*cloud.Cloud]{},
		&failover.OutOfService[*cloud.Cloud]{},
		&autogrow.Feature[*cloud.Cloud]{},
		&labeltags.Feature[*cloud.Cloud]{},
		&deletionhold.Feature[*cloud.Cloud]{},
		&health.Feature[*cloud.Cloud]{},
	}
}
