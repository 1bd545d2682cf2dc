package top

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/cleat/cleat/internal/kubectl/terminal"
)

// Print writes the table.
func (r Report) Print(s *terminal.Screen, wide, headers bool) {
	if len(r.Items) == 0 {
		return
	}
	header := []string{
		"NAMESPACE", "CLAIM", "NODE", "TYPE", "IOPS", "MIB/S", "LATENCY", "QUEUE", "LIMITED-BY",
		"READS/S", "WRITES/S", "READ-LATENCY", "WRITE-LATENCY", "VOLUME",
	}
	first, end := 1, 9
	if r.allNamespaces {
		first = 0
	}
	if wide {
		end = len(header)
	}
	if header = header[first:end]; !headers {
		header = nil
	}
	rows := make([][]terminal.Span, len(r.Items))
	for i, row := range r.Items {
		rows[i] = row.cells()[first:end]
	}
	s.Table(header, rows)
}

// PrintFindings says why each slow volume is slow, and what would help.
func (r Report) PrintFindings(s *terminal.Screen) {
	for _, row := range r.Items {
		name := row.Claim
		if r.allNamespaces {
			name = row.Namespace + "/" + name
		}
		for _, f := range row.Findings {
			s.Line()
			s.Paragraph(terminal.Yellow.Text(name+": "), terminal.Plain.Text(f.Message))
			if f.Advice != "" {
				s.Paragraph(terminal.Plain.Text("  "), terminal.Plain.Text(f.Advice))
			}
		}
	}
}

func (r Row) cells() []terminal.Span {
	var iops, throughput, latency, queue, reads, writes, readLatency, writeLatency string
	if rates := r.Rates; rates != nil {
		iops = against(fmt.Sprintf("%.0f", rates.Total.IOPS), r.IOPSLimit)
		throughput = against(fmt.Sprintf("%.1f", rates.Total.Throughput), r.ThroughputLimit)
		reads, writes = fmt.Sprintf("%.0f", rates.Read.IOPS), fmt.Sprintf("%.0f", rates.Write.IOPS)
		latency, readLatency, writeLatency = rates.Total.latency(), rates.Read.latency(), rates.Write.latency()
	}
	if r.QueueLength != nil {
		queue = strconv.FormatUint(*r.QueueLength, 10)
	}
	var reasons []string
	for _, f := range r.Findings {
		reasons = append(reasons, strings.TrimSuffix(string(f.Reason), "Exceeded"))
	}
	text := terminal.Plain.Text
	return []terminal.Span{
		text(r.Namespace), text(r.Claim), text(r.Node), text(string(r.Type)), text(iops), text(throughput), text(latency), text(queue),
		terminal.Yellow.Text(strings.Join(reasons, ",")), text(reads), text(writes), text(readLatency), text(writeLatency), text(string(r.Volume)),
	}
}

func against(figure string, limit int32) string {
	if limit == 0 {
		return figure
	}
	return fmt.Sprintf("%s/%d", figure, limit)
}

func (f Flow) latency() string {
	if f.IOPS == 0 {
		return ""
	}
	return fmt.Sprintf("%.1fms", f.LatencyMillis)
}
